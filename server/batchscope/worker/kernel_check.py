"""Checks a backend on the current device: against the reference, and for batch invariance."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from batchscope.backends import make_backend
from batchscope.backends.base import Backend
from batchscope.backends.batch import ForwardBatch
from batchscope.model.decoder import Decoder
from batchscope.model.loading.checkpoint import RandomWeights
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.layers import AttentionConfig, LayerConfig, MoeConfig
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import get_num_required_blocks
from batchscope.scheduler.kv_cache.state_indices import NO_STATE_INDEX, StateIndices
from batchscope.scheduler.sequence import SamplingParams
from batchscope.utils.errors import SetupError
from batchscope.worker.sampling.metadata import build_sampling_metadata

LOGIT_TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}
# Backends quantize a few inputs to different integers, and the reference quantizes no queries.
QUANTIZATION_TOLERANCE = 0.04
MIN_SAMPLER_AGREEMENT = 0.9
SAMPLE_COUNT = 40
SEQUENCE_LENGTH = 300  # longer than one split-KV partition of the CUDA attention kernel
MAX_SLIDING_WINDOW = 100
MAX_EXPERTS = 24
MAX_VOCAB_SIZE = 4096
# Enough prompts to occupy a whole GPU, so that attention runs without split-KV partitioning.
LONG_PROMPT_COUNTS = {"cpu": 0, "cuda": 8}
BATCH_SIZES = (1, 2, 3, 5, 8, 9, 16, 17, 33, 64, 65, 129, 256)
CHUNK_SIZES = (7, 32, 100, 600, 2100)
SNAPSHOT_STATE_INDEX = 0

ChunkRange = tuple[int, int, int]  # sequence index, start position, end position (exclusive)


@dataclass(frozen=True)
class CheckResult:
    """One row of `batchscope check`. The field names are keys of its JSON output."""

    name: str
    found: str  # the measured value
    passed: bool


class StableRoutingWeights(RandomWeights):
    """Random MoE weights whose routing does not depend on rounding.

    If two experts' router scores were close, two correct backends could select different experts.
    So the scores are the embedding's first `num_experts` features, which no layer changes, and each
    token's top scores are far above the others.
    """

    def __init__(self, model_config: ModelConfig, moe_config: MoeConfig) -> None:
        super().__init__(model_config.norm_offset)
        self.moe_config = moe_config

    def get_tensor(self, name: str, *size: int) -> Tensor:
        tensor = super().get_tensor(name, *size)
        num_experts = self.moe_config.num_experts
        top_k = self.moe_config.num_experts_per_token
        if "embed_tokens" in name:
            generator = torch.Generator().manual_seed(0)
            ranks = torch.rand(size[0], num_experts, generator=generator).argsort()
            tensor[:, :num_experts] = torch.where(ranks < top_k, 0.06 + 0.04 * ranks / top_k, 0)
        elif name.endswith("mlp.gate.weight"):
            return torch.eye(*size)
        elif re.search(r"(o|out|down)_proj", name):
            tensor[:num_experts] = 0
        return tensor


def build_small_decoder(
    backend: Backend, backend_name: str, max_step_tokens: int, max_sequences: int
) -> Decoder:
    """Builds a small version of `backend`'s model on the backend `backend_name`: one layer of each
    kind (at least two layers), random weights, and caches that are filled with NaN."""
    full_config = backend.model_config
    layers = tuple(dict.fromkeys(full_config.layers))
    if len(layers) == 1:
        layers = full_config.layers[:2]
    model_config = replace(
        full_config,
        layers=tuple(map(_shrink_layer, layers)),
        vocab_size=min(full_config.vocab_size, MAX_VOCAB_SIZE),
    )
    step_limits = StepLimits(
        max_tokens=max_step_tokens,
        max_sequences=max_sequences,
        max_logit_rows=max_sequences,
        max_context_tokens=SEQUENCE_LENGTH,
    )
    weights: RandomWeights
    if moe_config := model_config.moe_config:
        weights = StableRoutingWeights(model_config, moe_config)
    else:
        weights = RandomWeights(model_config.norm_offset)
    small_backend = make_backend(
        backend_name, backend.device, model_config, step_limits, backend.formats
    )
    decoder = Decoder(small_backend, weights)
    decoder.allocate_cache(
        max_sequences * get_num_required_blocks(SEQUENCE_LENGTH), state_count=max_sequences + 1
    )
    for cache in chain(decoder.kv_caches, *decoder.state_caches):
        cache.fill_(torch.nan)
    return decoder


def _shrink_layer(layer: LayerConfig) -> LayerConfig:
    """Shortens a sliding window so that SEQUENCE_LENGTH exceeds it, and limits `num_experts`."""
    mixer = layer.mixer
    if isinstance(mixer, AttentionConfig) and mixer.sliding_window:
        mixer = replace(mixer, sliding_window=min(mixer.sliding_window, MAX_SLIDING_WINDOW))
    mlp = layer.mlp
    if isinstance(mlp, MoeConfig):
        max_experts = max(mlp.num_experts_per_token, min(MAX_EXPERTS, mlp.hidden_size // 2))
        mlp = replace(mlp, num_experts=min(mlp.num_experts, max_experts))
    return LayerConfig(mixer, mlp)


def run_chunks(decoder: Decoder, chunks: Sequence[ChunkRange]) -> Tensor:
    """Runs one step, and returns the logits of each chunk's last position. A sequence's index
    determines its token ids, its blocks and its state index."""
    vocab_size = decoder.backend.model_config.vocab_size
    blocks_per_sequence = get_num_required_blocks(SEQUENCE_LENGTH)
    chunk_inputs = []
    for sequence_index, start, end in chunks:
        token_ids = np.random.default_rng(sequence_index).integers(vocab_size, size=SEQUENCE_LENGTH)
        first_block = sequence_index * blocks_per_sequence
        block_table = array("i", reversed(range(first_block, first_block + blocks_per_sequence)))
        chunk_inputs.append((array("i", token_ids[start:end]), start, block_table))
    last_rows = np.cumsum([end - start for _, start, end in chunks]) - 1
    state_indices = [_get_state_indices(*chunk) for chunk in chunks]
    batch = ForwardBatch.from_chunks(chunk_inputs, last_rows.tolist(), state_indices)
    return decoder(batch).clone()


def _get_state_indices(sequence_index: int, start: int, end: int) -> StateIndices:
    """Sequence 0 saves its state before its last token at SNAPSHOT_STATE_INDEX, and a chunk of only
    that token starts from there."""
    state_index = sequence_index + 1
    source = state_index if start else NO_STATE_INDEX
    last_position = SEQUENCE_LENGTH - 1
    if sequence_index == 0:
        if start == last_position:
            return StateIndices(source=SNAPSHOT_STATE_INDEX, target=state_index)
        if end == last_position:
            return StateIndices(source, target=SNAPSHOT_STATE_INDEX)
        if end == SEQUENCE_LENGTH:
            snapshot = (last_position, SNAPSHOT_STATE_INDEX)
            return StateIndices(source, target=state_index, snapshots=(snapshot,))
    return StateIndices(source, target=state_index)


def get_logit_tolerance(backend: Backend) -> float:
    tolerance = LOGIT_TOLERANCE[backend.device.dtype]
    if backend.formats.use_integer_matmul or backend.formats.kv.is_quantized:
        tolerance += QUANTIZATION_TOLERANCE
    return tolerance


def measure_logit_error(backend: Backend) -> float:
    """Returns the largest relative L2 error of a row of logits, against the reference backend."""
    short_length = 6 + SEQUENCE_LENGTH // 8
    steps: list[list[ChunkRange]] = [
        [(0, 0, SEQUENCE_LENGTH - 2), (1, 0, 5)],
        [(0, SEQUENCE_LENGTH - 2, SEQUENCE_LENGTH - 1), (1, 5, short_length), (2, 0, 1)],
        [(0, SEQUENCE_LENGTH - 1, SEQUENCE_LENGTH), (1, short_length, short_length + 1), (2, 1, 2)],
    ]
    long_prompt_count = LONG_PROMPT_COUNTS[backend.device.device_type]
    if long_prompt_count:
        steps.append([(index, 0, SEQUENCE_LENGTH) for index in range(long_prompt_count)])

    def compute_logits(backend_name: str) -> Tensor:
        decoder = build_small_decoder(
            backend,
            backend_name,
            max_step_tokens=max(SEQUENCE_LENGTH + 3, long_prompt_count * SEQUENCE_LENGTH),
            max_sequences=max(3, long_prompt_count),
        )
        logits = torch.cat([run_chunks(decoder, chunks) for chunks in steps])
        backend.device.synchronize()  # the decoder's graphs must finish before it is freed
        return logits

    logits = compute_logits(backend.name)
    reference_logits = compute_logits("reference")
    return float(((logits - reference_logits).norm(dim=1) / reference_logits.norm(dim=1)).max())


def measure_sampler_agreement(backend: Backend) -> float:
    """Returns the fraction of sampled tokens that equal the reference backend's. It may be below 1,
    because a uniform sample on the boundary between two tokens can round either way."""
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(SAMPLE_COUNT, backend.model_config.vocab_size, generator=generator)
    logits = logits.to(backend.device.device_type)
    variants = [
        SamplingParams(),
        SamplingParams(temperature=0),
        SamplingParams(top_k=40),
        SamplingParams(top_p=0.9),
        SamplingParams(min_p=0.05),
    ]
    sampling_metadata = build_sampling_metadata(cycle(variants), positions=range(SAMPLE_COUNT))
    reference = make_backend("reference", backend.device, backend.model_config, backend.step_limits)
    token_ids = backend.sample(logits, sampling_metadata)
    reference_token_ids = reference.sample(logits, sampling_metadata)
    return float((token_ids == reference_token_ids).float().mean())


def find_batch_invariance_violations(
    backend: Backend, batch_sizes: Sequence[int], chunk_sizes: Sequence[int]
) -> list[str]:
    """Describes each batch size and chunk size that changes any bit of a sequence's last logits."""
    decoder = build_small_decoder(
        backend,
        backend.name,
        max_step_tokens=max(SEQUENCE_LENGTH, *batch_sizes, *chunk_sizes),
        max_sequences=max(batch_sizes),
    )
    expected_logits = run_chunks(decoder, [(0, 0, SEQUENCE_LENGTH)])[0]
    violations = []
    for batch_size in batch_sizes:
        other_chunks = [(index, 0, 1) for index in range(1, batch_size)]
        logits = run_chunks(decoder, [*other_chunks, (0, SEQUENCE_LENGTH - 1, SEQUENCE_LENGTH)])
        if not logits[-1].equal(expected_logits):
            violations.append(f"decoding among {batch_size}")
    for chunk_size in chunk_sizes:
        # Other prompts fill a step whose `chunk_size` exceeds the sequence's length.
        prompt_count = min(chunk_size // SEQUENCE_LENGTH, max(batch_sizes))
        other_chunks = [(index, 0, SEQUENCE_LENGTH) for index in range(1, prompt_count)]
        for start in range(0, SEQUENCE_LENGTH, chunk_size):
            end = min(start + chunk_size, SEQUENCE_LENGTH)
            logits = run_chunks(decoder, [*other_chunks, (0, start, end)])
        if not logits[-1].equal(expected_logits):
            violations.append(f"prefill in steps of {chunk_size}")
    return violations


def check_backend(backend: Backend) -> list[CheckResult]:
    """The correctness checks of `batchscope check`."""
    error = measure_logit_error(backend)
    tolerance = get_logit_tolerance(backend)
    agreement = measure_sampler_agreement(backend)
    results = [
        CheckResult(
            name="Logits match the reference",
            found=f"error {error:.1e}, at most {tolerance:g}",
            passed=error <= tolerance,
        ),
        CheckResult(
            name="Draws match the reference",
            found=f"{agreement:.0%}",
            passed=agreement >= MIN_SAMPLER_AGREEMENT,
        ),
    ]
    if backend.name != "reference":
        violations = find_batch_invariance_violations(backend, BATCH_SIZES, CHUNK_SIZES)
        summary = "; ".join(violations) if violations else "to the bit"
        results.append(CheckResult(name="Batch-invariant", found=summary, passed=not violations))
    return results


def validate_kernels(backend: Backend) -> None:
    """The start-up check. Raises SetupError if the backend disagrees with the reference."""
    are_logits_close = measure_logit_error(backend) <= get_logit_tolerance(backend)
    if not are_logits_close or measure_sampler_agreement(backend) < MIN_SAMPLER_AGREEMENT:
        raise SetupError(
            f"The {backend.name} kernels disagree with the reference on this GPU. "
            "Run `batchscope check`, and serve with --backend reference meanwhile."
        )
