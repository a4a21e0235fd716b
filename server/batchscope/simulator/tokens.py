"""A simulated model's tokens. There is no vocabulary: text is split roughly as a real tokenizer
splits it, a token's id is a hash of its text, and the model always generates WORD_TOKEN_ID."""

import re
import zlib
from collections.abc import Iterator

EOS_TOKEN_ID = 0
WORD_TOKEN_ID = 1
FIRST_HASHED_TOKEN_ID = 2
TEXT_BY_TOKEN_ID = {EOS_TOKEN_ID: "<|end|>", WORD_TOKEN_ID: " simulated"}
TOKEN_PATTERN = re.compile(r" ?[A-Za-z]{1,10}|\d{1,3}| ?[^\w\s]{1,2}|\s{1,16}|.")


def iter_token_ids(text: str, vocab_size: int) -> Iterator[int]:
    """Texts with a common prefix get token ids with a common prefix, as the prefix cache needs."""
    num_hashed_ids = vocab_size - FIRST_HASHED_TOKEN_ID
    for match in TOKEN_PATTERN.finditer(text):
        token_text = match.group()
        if token_text == TEXT_BY_TOKEN_ID[WORD_TOKEN_ID]:
            yield WORD_TOKEN_ID
        else:
            yield FIRST_HASHED_TOKEN_ID + zlib.crc32(token_text.encode()) % num_hashed_ids
