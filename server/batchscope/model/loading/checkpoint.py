"""Reads tensors by name, from safetensors files or from a seeded random generator."""

import errno
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchscope.model.loading.dequantize import DequantizedWeights
from batchscope.model.loading.layouts import (
    FUSED_EXPERTS_PATTERN,
    SKIPPED_TENSOR_PATTERN,
    NameMappedWeights,
    get_expert_tensor_name,
)
from batchscope.model.loading.source import (
    WEIGHTS_FILE_NAME,
    WEIGHTS_INDEX_FILE_NAME,
    ModelSource,
    read_weight_map,
)
from batchscope.model_config.quantization_config import ORIGINAL_CHECKPOINT_HINT
from batchscope.utils.errors import SetupError

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# The mapped pages of an open file count as a second copy of the weights, so the file is closed
# after this many bytes. Reopening it for every tensor would parse its header every time, and a
# mixture of experts has tens of thousands of tensors.
MAX_BYTES_PER_OPEN = 32 << 20


class WeightReader(Protocol):
    """A source of a model's tensors, by their Hugging Face names."""

    def get_tensor(self, name: str, *size: int) -> Tensor:
        """Returns the floating-point tensor `name` of shape `size`, and marks it as read.

        Raises SetupError if the tensor is missing, or has another shape or an unsupported dtype."""

    def finish_loading(self) -> None:
        """Closes open files. Raises SetupError if a tensor that the decoder should have used is
        still unread."""


class ExpertSlice(NamedTuple):
    """The location of one expert's tensor within a tensor that holds all of a layer's experts."""

    fused_name: str
    expert_index: int


class SafetensorsCheckpoint:
    """Reads a single-file or sharded safetensors checkpoint, with at most one file open."""

    def __init__(self, directory: Path, weights_file_name: str = WEIGHTS_FILE_NAME) -> None:
        self.directory = directory
        if (directory / weights_file_name).exists():
            with _open_safetensors(directory / weights_file_name) as file:
                weight_map = dict.fromkeys(file.keys(), weights_file_name)
        elif (directory / WEIGHTS_INDEX_FILE_NAME).exists():
            weight_map = read_weight_map(directory / WEIGHTS_INDEX_FILE_NAME)
        else:
            raise SetupError(
                f"{directory} has no {weights_file_name}. Download it, or save as safetensors."
            )
        self.weight_map = {
            name: file_name
            for name, file_name in weight_map.items()
            if not SKIPPED_TENSOR_PATTERN.match(name)
        }
        self.exit_stack = ExitStack()
        self.open_file: safe_open | None = None
        self.open_file_name = ""
        self.bytes_read = 0
        self.expert_slices: dict[str, ExpertSlice] = {}
        self._index_fused_experts()
        self.unread_names = set(self.weight_map)

    def get_tensor(self, name: str, *size: int) -> Tensor:
        return self.read_validated_tensor(name, FLOAT_DTYPES, size)

    def read_validated_tensor(
        self, name: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]
    ) -> Tensor:
        """Returns the tensor `name` and marks it as read. Raises SetupError unless it has one of
        `dtypes` and one of `shapes`."""
        tensor = self.peek_tensor(name)
        if tensor.dtype not in dtypes and dtypes == FLOAT_DTYPES:
            raise SetupError(
                f"{name} is quantized ({tensor.dtype}), but lacks a scale that config.json "
                f"describes. {ORIGINAL_CHECKPOINT_HINT}"
            )
        if tensor.dtype not in dtypes:
            raise SetupError(
                f"{name} is {tensor.dtype}, but the config implies {dtypes[0]}. "
                f"{ORIGINAL_CHECKPOINT_HINT}"
            )
        if tensor.shape not in shapes:
            raise SetupError(
                f"{name} has shape {tuple(tensor.shape)}, but the config implies {shapes[0]}. "
                "Use files that belong together."
            )
        self.unread_names.discard(name)
        return tensor

    def peek_tensor(self, name: str) -> Tensor:
        """Returns the tensor `name` without validating it or marking it as read."""
        if name not in self.weight_map:
            raise SetupError(
                f"{self.directory} lacks the tensor {name}. Use a complete checkpoint."
            )
        with self._use_file_containing(name) as file:
            if name in self.expert_slices:
                fused_name, expert_index = self.expert_slices[name]
                tensor = file.get_slice(fused_name)[expert_index]
            else:
                tensor = file.get_tensor(name)
        self.bytes_read += tensor.nbytes
        if self.bytes_read > MAX_BYTES_PER_OPEN:
            self._close_file()
        return tensor

    def finish_loading(self) -> None:
        self._close_file()
        # Some checkpoints also store RoPE's frequencies, or a copy of a tied LM head.
        for name in sorted(self.unread_names - {"lm_head.weight"}):
            if not name.endswith("inv_freq"):
                raise SetupError(
                    f"{self.directory} has the tensor {name}, which cannot be applied correctly. "
                    "Use files that match their config."
                )

    def _index_fused_experts(self) -> None:
        """Replaces each fused expert tensor in `weight_map` with one entry per expert."""
        for fused_name in list(self.weight_map):
            fused_match = FUSED_EXPERTS_PATTERN.fullmatch(fused_name)
            if fused_match is None:
                continue
            with self._use_file_containing(fused_name) as file:
                fused_shape = file.get_slice(fused_name).get_shape()
            expert_count = fused_shape[0] if fused_shape else 0
            file_name = self.weight_map.pop(fused_name)
            for expert_index in range(expert_count):
                name = get_expert_tensor_name(fused_match, expert_index)
                self.expert_slices[name] = ExpertSlice(fused_name, expert_index)
                self.weight_map[name] = file_name

    @contextmanager
    def _use_file_containing(self, tensor_name: str) -> Iterator[safe_open]:
        """Yields the file that contains `tensor_name`, and leaves it open for the next read."""
        file_name = self.weight_map[tensor_name]
        path = self.directory / file_name
        if self.open_file is None or self.open_file_name != file_name:
            self._close_file()
            self.open_file = self.exit_stack.enter_context(_open_safetensors(path))
            self.open_file_name = file_name
        with _translate_safetensors_errors(path):
            yield self.open_file

    def _close_file(self) -> None:
        self.exit_stack.close()
        self.open_file = None
        self.open_file_name = ""
        self.bytes_read = 0


class RandomWeights:
    """Deterministic noise at the scale of real weights. Every tensor repeats one pool of samples,
    because generating billions of samples takes minutes."""

    POOL_SIZE = 1_048_573  # prime, so that no two rows of a matrix are equal

    def __init__(self, norm_offset: float = 0) -> None:
        self.norm_offset = norm_offset
        generator = torch.Generator().manual_seed(0)
        self.noise_pool = (0.02 * torch.randn(self.POOL_SIZE, generator=generator)).bfloat16()

    def get_tensor(self, name: str, *size: int) -> Tensor:
        element_count = math.prod(size)
        pool_shift = zlib.crc32(name.encode()) % self.POOL_SIZE
        repeat_count = math.ceil(element_count / self.POOL_SIZE)
        noise = self.noise_pool.roll(pool_shift).repeat(repeat_count)[:element_count].view(size)
        if name.endswith("layers.0.self_attn.k_proj.bias"):  # large, as in Qwen2.5
            return 150 * noise
        if "norm" in name:
            norm_offset = 0 if "linear_attn" in name else self.norm_offset
            return 1 - norm_offset + noise
        return noise

    def finish_loading(self) -> None:
        pass


def open_weights(source: ModelSource, dtype: torch.dtype = torch.float32) -> WeightReader:
    """Returns a reader for the tensors of `source`. Weights that were saved in 8 bits are
    dequantized to `dtype`, and all others keep their saved dtype."""
    model_config = source.model_config
    if source.directory is None:
        return RandomWeights(model_config.norm_offset)
    checkpoint = SafetensorsCheckpoint(Path(source.directory))
    weights: WeightReader = checkpoint
    if source.quantization:
        weights = DequantizedWeights(checkpoint, source.quantization, dtype)
    weights = NameMappedWeights(weights, checkpoint_names=checkpoint.weight_map)
    has_lm_head = any(
        name in checkpoint.weight_map for name in ("lm_head.weight", "lm_head.weight_packed")
    )
    if model_config.tie_word_embeddings and has_lm_head:
        size = (model_config.vocab_size, model_config.hidden_size)
        lm_head = weights.get_tensor("lm_head.weight", *size)
        embeddings = weights.get_tensor("model.embed_tokens.weight", *size)
        if not lm_head.equal(embeddings):
            raise SetupError(
                "config.json ties the embeddings, but lm_head.weight differs from them. "
                "Set tie_word_embeddings to false."
            )
    return weights


@contextmanager
def _open_safetensors(path: Path) -> Iterator[safe_open]:
    try:
        path.open("rb").close()  # safetensors reports any failure to open as a missing file
    except OSError as error:
        remedy = "Download it again" if error.errno == errno.ENOENT else "Make it readable"
        raise SetupError(f"Cannot open {path}: {error.strerror}. {remedy}.") from None
    with _translate_safetensors_errors(path), safe_open(path, "pt") as file:
        yield file


@contextmanager
def _translate_safetensors_errors(path: Path) -> Iterator[None]:
    """Converts a SafetensorError into a SetupError that names `path`."""
    try:
        yield
    except SafetensorError as error:
        raise SetupError(f"{path} is truncated or damaged ({error}). Download it again.") from None
