"""Loads a checkpoint's tokenizer. Imports no torch."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from batchscope.model.loading.source import has_tokenizer
from batchscope.utils.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

TOKENIZER_PROBE_TEXT = "It's 12345 km,  or so.\n\n(Grüße, 世界)"


def load_tokenizer(directory: Path) -> "PreTrainedTokenizerFast":
    """Raises SetupError if the tokenizer files in `directory` are missing or cannot be loaded."""
    # Importing transformers is slow, and not every command needs it.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not has_tokenizer(directory):
        raise SetupError(f"{directory} has no tokenizer.json. Save the model's tokenizer there.")
    try:
        if not (directory / "tokenizer.json").exists():
            return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        # AutoTokenizer rebuilds the tokenizer from its declared class, which is often wrong. The
        # model was trained with tokenizer.json, so that file is used unless the two agree.
        file_tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
        with contextlib.suppress(Exception):
            auto_tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            if _round_trip_probe_text(auto_tokenizer) == _round_trip_probe_text(file_tokenizer):
                return auto_tokenizer
        return file_tokenizer
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise SetupError(
            f"Cannot load the tokenizer in {directory}: {cause} Restore its files."
        ) from None


def _round_trip_probe_text(tokenizer: "PreTrainedTokenizerFast") -> tuple[list[int], str]:
    """The token ids of TOKENIZER_PROBE_TEXT, and the text that they decode to."""
    token_ids = tokenizer.encode(TOKENIZER_PROBE_TEXT, add_special_tokens=False)
    return token_ids, tokenizer.backend_tokenizer.decode(token_ids)
