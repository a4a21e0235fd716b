"""Measures how much quantization changes a model's next-token distributions."""

import tomllib
from array import array
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from batchscope.backends.batch import ForwardBatch
from batchscope.model.decoder import Decoder
from batchscope.model.loading.source import ModelSource, has_tokenizer
from batchscope.model.loading.tokenizer import load_tokenizer
from batchscope.scheduler.kv_cache.block_pool import get_num_required_blocks
from batchscope.utils.errors import SetupError

EVALUATION_TEXTS: dict[str, str] = tomllib.loads(
    files(__package__).joinpath("texts.toml").read_text()
)
MAX_TEXT_TOKENS = 512  # of each text


class LogprobDivergence(NamedTuple):
    kl: float  # the mean over positions, in nats
    top_token_agreement: float  # the fraction of positions with the same most likely token


def tokenize_texts(source: ModelSource, max_context_tokens: int) -> list[list[int]]:
    """Tokenizes and truncates EVALUATION_TEXTS. Returns [] for a model without a tokenizer, or with
    random weights, whose predictions are meaningless."""
    if not (source.directory and has_tokenizer(Path(source.directory))):
        return []
    tokenizer = load_tokenizer(Path(source.directory))
    max_tokens = min(MAX_TEXT_TOKENS, max_context_tokens)
    tokenized_texts = [
        tokenizer.encode(text.strip())[:max_tokens] for text in EVALUATION_TEXTS.values()
    ]
    max_token_id = max(map(max, tokenized_texts))
    if max_token_id >= source.model_config.vocab_size:
        raise SetupError(
            "The tokenizer has more tokens than the model. Use files that belong together."
        )
    return tokenized_texts


def compute_logprobs(decoder: Decoder, token_ids: list[int]) -> Tensor:
    """Returns the next-token logprobs at each position. Overwrites the KV cache's first blocks."""
    block_table = array("i", range(get_num_required_blocks(len(token_ids))))
    chunk_size = decoder.backend.step_limits.max_logit_rows
    logprobs = torch.empty(len(token_ids), decoder.backend.model_config.vocab_size)
    for start in range(0, len(token_ids), chunk_size):
        chunk_token_ids = array("i", token_ids[start : start + chunk_size])
        batch = ForwardBatch.from_chunks(
            [(chunk_token_ids, start, block_table)], logit_indices=range(len(chunk_token_ids))
        )
        logprobs[start : start + chunk_size] = decoder(batch).log_softmax(1)
    return logprobs


def compute_divergence(reference_logprobs: Tensor, quantized_logprobs: Tensor) -> LogprobDivergence:
    kl = torch.nn.functional.kl_div(
        quantized_logprobs, reference_logprobs, reduction="batchmean", log_target=True
    )
    is_same_top_token = reference_logprobs.argmax(1) == quantized_logprobs.argmax(1)
    return LogprobDivergence(
        kl=float(kl), top_token_agreement=float(is_same_top_token.float().mean())
    )
