"""Converts between text and token ids with the model's Hugging Face tokenizer."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from batchscope.api.http.errors import ApiError
from batchscope.api.tool_calling.call_formats import OUTPUT_MARKER_TOKENS
from batchscope.model.loading.source import ModelSource
from batchscope.model.loading.tokenizer import load_tokenizer
from batchscope.simulator.tokens import TEXT_BY_TOKEN_ID, iter_token_ids

# Byte-level BPE represents each byte by a printable character.
UNICODE_TO_BYTE = {character: byte for byte, character in bytes_to_unicode().items()}
PLAIN_CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
TRUNCATION_MARGIN_TOKENS = 64  # truncating a text can add a few tokens at its end


class Tokenizer:
    """Wraps the model's tokenizer, and adds length limits and validation of token ids."""

    def __init__(self, source: ModelSource) -> None:
        self.vocab_size = source.model_config.vocab_size
        self.hf_tokenizer = self._load_hf_tokenizer(source)
        self.backend_tokenizer = self.hf_tokenizer.backend_tokenizer
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()

        added_tokens = self.backend_tokenizer.get_added_tokens_decoder()
        self.special_tokens = {
            token_id: token for token_id, token in added_tokens.items() if token.special
        }
        # The special tokens whose text even the output's grammar and parser do not see
        self.skipped_token_ids = {
            token_id
            for token_id, token in self.special_tokens.items()
            if token.content not in OUTPUT_MARKER_TOKENS
        }

        self.eos_token_ids = set(source.eos_token_ids)
        tokenizer_eos_token_id = self.hf_tokenizer.eos_token_id
        if tokenizer_eos_token_id is not None and 0 <= tokenizer_eos_token_id < self.vocab_size:
            self.eos_token_ids.add(tokenizer_eos_token_id)
        # A built-in model config has no EOS token, but a grammar needs a token to end with.
        self.grammar_eos_token_ids = self.eos_token_ids or {self.vocab_size - 1}

        # Decoding after an ordinary token keeps the leading space that SentencePiece would drop.
        prefix_encoding = self.backend_tokenizer.encode("a", add_special_tokens=False)
        self.decode_prefix_token_ids = prefix_encoding.ids[-1:]
        self.decode_prefix_length = len(self.backend_tokenizer.decode(self.decode_prefix_token_ids))
        self.get_token_text_and_bytes = functools.cache(self._compute_token_text_and_bytes)

    def find_padding_token_ids(self) -> list[int]:
        """Returns the ids that have a row in the model's output matrix but no token."""
        return [
            token_id
            for token_id in range(self.vocab_size)
            if self.backend_tokenizer.id_to_token(token_id) is None
        ]

    def build_grammar_vocabulary(self, padding_token_ids: list[int]) -> list[bytes]:
        """Returns, for each token id, the bytes that the token adds to the output."""
        empty_token_ids = self.skipped_token_ids.union(
            self.grammar_eos_token_ids, padding_token_ids
        )
        return [
            b"" if token_id in empty_token_ids else self._compute_token_text_and_bytes(token_id)[1]
            for token_id in range(self.vocab_size)
        ]

    def validate_token_ids(self, token_ids: list[int], request_field: str) -> list[int]:
        """Returns `token_ids`, or raises ApiError if an id is outside the vocabulary."""
        if not token_ids:
            return token_ids
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self.vocab_size:
                raise ApiError(
                    f"token id {token_id} is not in 0 to {self.vocab_size - 1}.", request_field
                )
        return token_ids

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes a request's `prompt`. No second BOS is added if `text` begins with one."""
        token_ids = self.encode_text(text, max_tokens, "prompt", add_special_tokens)
        bos_token = self.hf_tokenizer.bos_token
        if add_special_tokens and bos_token and text.startswith(bos_token) and self._adds_bos_token:
            token_ids = token_ids[1:]
        return self.validate_token_ids(token_ids, "prompt")

    def encode_text(
        self, text: str, max_tokens: int, request_field: str, add_special_tokens: bool = False
    ) -> list[int]:
        """`max_tokens` only bounds the work (see `encode_with_limit`), not the result's length."""
        return encode_with_limit(
            self.backend_tokenizer, text, max_tokens, request_field, add_special_tokens
        )

    def compute_token_offsets(self, text: str, token_ids: Sequence[int]) -> list[int]:
        """Returns each token's character offset in `text`. `token_ids` is `encode(text)`."""
        [encoding] = self.backend_tokenizer.encode_batch([text], add_special_tokens=False)
        spans = encoding.offsets
        if len(encoding) < len(token_ids):  # `encode` added special tokens
            [encoding] = self.backend_tokenizer.encode_batch([text])
            spans = encoding.offsets[-len(token_ids) :]
        offsets = []
        for token_id, (start, end) in zip(token_ids, spans):
            # Some tokenizers exclude a token's leading space from its span.
            token_text, _ = self.get_token_text_and_bytes(token_id)
            if text.endswith(token_text, 0, end):
                start = min(start, end - len(token_text))
            offsets.append(start)
        return list(itertools.accumulate(offsets, max))

    def decode(self, token_ids: list[int]) -> str:
        return self.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]

    def decode_continuation(self, token_ids: list[int]) -> str:
        """Decodes `token_ids` as if other text preceded them, which keeps a leading space."""
        text = self.backend_tokenizer.decode(
            self.decode_prefix_token_ids + token_ids, skip_special_tokens=False
        )
        return text[self.decode_prefix_length :]

    def _load_hf_tokenizer(self, source: ModelSource) -> PreTrainedTokenizerFast:
        if source.directory:
            return load_tokenizer(Path(source.directory))
        return _build_byte_tokenizer(self.vocab_size)

    def _compute_token_text_and_bytes(self, token_id: int) -> tuple[str, bytes]:
        """The text of an incomplete character is "bytes:" and hex escapes, as in OpenAI's API."""
        text = self.decode_continuation([token_id])
        if "\ufffd" not in text:
            return text, text.encode()
        token = self.backend_tokenizer.id_to_token(token_id)
        if byte_fallback_match := re.fullmatch(r"<0x(..)>", token):
            token_bytes = bytes.fromhex(byte_fallback_match[1])
        elif UNICODE_TO_BYTE.keys() >= set(token):
            token_bytes = bytes(UNICODE_TO_BYTE[character] for character in token)
        else:
            return text, text.encode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes), token_bytes

    @functools.cached_property
    def _adds_bos_token(self) -> bool:
        return self.backend_tokenizer.encode("").ids[:1] == [self.hf_tokenizer.bos_token_id]


class SimulatedTokenizer(Tokenizer):
    """Token ids are hashes, so only the ids that the simulated model generates decode to text."""

    def encode_text(
        self, text: str, max_tokens: int, request_field: str, add_special_tokens: bool = False
    ) -> list[int]:
        max_counted_tokens = 2 * max_tokens
        token_ids = list(
            itertools.islice(iter_token_ids(text, self.vocab_size), max_counted_tokens + 1)
        )
        if len(token_ids) > max_counted_tokens:
            raise ApiError(
                f"has more than {max_counted_tokens} tokens, and the limit is {max_tokens}.",
                request_field,
            )
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        return "".join(TEXT_BY_TOKEN_ID.get(token_id) or f"<{token_id}>" for token_id in token_ids)

    def _load_hf_tokenizer(self, source: ModelSource) -> PreTrainedTokenizerFast:
        vocabulary = {text: token_id for token_id, text in TEXT_BY_TOKEN_ID.items()}
        backend_tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
        backend_tokenizer.decoder = tokenizers.decoders.Fuse()
        return PreTrainedTokenizerFast(
            tokenizer_object=backend_tokenizer, chat_template=PLAIN_CHAT_TEMPLATE
        )


def encode_with_limit(
    backend_tokenizer: tokenizers.Tokenizer,
    text: str,
    max_tokens: int,
    request_field: str,
    add_special_tokens: bool = False,
) -> list[int]:
    """Tokenizes growing prefixes of `text`, so that a huge text is rejected after bounded work.

    Raises ApiError only if a prefix is already too long. The result may exceed `max_tokens`.
    """
    prefix_length = max(12 * max_tokens, 1 << 17)
    while True:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = backend_tokenizer.encode_batch_fast(
            [text[:prefix_length]], add_special_tokens=add_special_tokens
        )
        if prefix_length >= len(text):
            return encoding.ids
        if len(encoding) > max_tokens + TRUNCATION_MARGIN_TOKENS:
            raise ApiError(
                f"its first {prefix_length} of {len(text)} characters are already "
                f"{len(encoding)} tokens, and the limit is {max_tokens}.",
                request_field,
            )
        prefix_length *= 2


def _build_byte_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """For built-in model configs: one token for each byte. Higher ids decode to their number."""
    numbered_tokens = {f"Ġ{token_id}": token_id for token_id in range(256, vocab_size)}
    vocabulary = UNICODE_TO_BYTE | numbered_tokens
    backend_tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, chat_template=PLAIN_CHAT_TEMPLATE
    )
