"""The cpu backend's memory allocation and layouts: weights, KV cache and recurrent states."""

import contextlib
import math
import mmap
from collections.abc import Iterable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from batchscope.backends.base import Backend, DeltaNetStates, LinearWeights
from batchscope.backends.cpu import delta_net, packing
from batchscope.backends.cpu.packing import round_up
from batchscope.backends.cpu.tile import PANEL_WIDTH
from batchscope.backends.cpu.vector import LANE_COUNT
from batchscope.backends.device import Device
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats, NumberFormat
from batchscope.model_config.layers import DeltaNetConfig
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

SLAB_BYTES = 256 << 20
ALIGNMENT_BYTES = 4096


def allocate_mmap(size_bytes: int) -> Tensor:
    """Return zeroed bytes that use no memory until accessed, on huge pages where available."""
    region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


def _get_packed_shape(weight: Tensor, format: NumberFormat, gated: bool) -> tuple[int, int, int]:
    """Return the [panel, group, word] shape of `weight` after packing."""
    panel_count = len(packing.get_panel_row_indices(len(weight), gated))
    group_count, words_per_group = packing.get_panel_shape(format, in_features=weight.shape[1])
    return panel_count, group_count, words_per_group


class CpuStorage(Backend[None]):
    """The loading and allocation methods of `CpuBackend`."""

    def __init__(
        self,
        device: Device,
        model_config: ModelConfig,
        formats: ModelFormats,
        step_limits: StepLimits,
    ) -> None:
        super().__init__(device, model_config, formats, step_limits)
        self.padded_head_dim = round_up(self.heads.head_dim, formats.kv.group_size or PANEL_WIDTH)
        self.slab = torch.empty(0, dtype=torch.uint8)  # the unallocated rest of the current slab

    def load_vector(self, values: Tensor) -> Tensor:
        """Pad `values` with zeros, so that kernels can read a whole SIMD vector past the end."""
        padding = round_up(len(values) + LANE_COUNT) - len(values)
        return super().load_vector(F.pad(values, (0, padding)))

    def load_matrix(
        self, weight: Tensor, bias: Tensor | None, format: NumberFormat
    ) -> LinearWeights:
        return self._pack_weights(weight, bias, format, gated=False)

    def load_gated_matrix(
        self, gate_up: Tensor, bias: Tensor | None, format: NumberFormat
    ) -> LinearWeights:
        return self._pack_weights(gate_up, bias, format, gated=True)

    def load_expert_matrices(
        self, weights: Iterable[Tensor], expert_count: int, format: NumberFormat, gated: bool
    ) -> LinearWeights:
        stacked_weight = None
        input_scales = []
        for expert_index, weight in enumerate(weights):
            if stacked_weight is None:
                packed_shape = _get_packed_shape(weight, format, gated)
                stacked_weight = self._allocate_tensor(torch.int32, expert_count, *packed_shape)
            expert = self._pack_weights(
                weight, bias=None, format=format, gated=gated, out=stacked_weight[expert_index]
            )
            if expert.input_scales is not None:
                input_scales.append(expert.input_scales)
        return expert._replace(
            weight=cast(Tensor, stacked_weight),
            input_scales=torch.stack(input_scales) if input_scales else None,
        )

    def _pack_weights(
        self,
        weight: Tensor,
        bias: Tensor | None,
        format: NumberFormat,
        gated: bool,
        out: Tensor | None = None,
    ) -> LinearWeights:
        """Convert `weight` to `format` and pack it into panels, in `out` if that is not None.

        The returned bias is in the order of the panels' columns, and is zero if `bias` is None.
        """
        if out is None:
            out = self._allocate_tensor(torch.int32, *_get_packed_shape(weight, format, gated))
        out_features = len(weight)
        scales = None
        input_scales = None
        if format.is_quantized:
            weight, scales, input_scales = self.quantize_weight(weight, format)
        row_indices = packing.get_panel_row_indices(out_features, gated)
        packing.pack_matrix(weight, scales, row_indices, format, out, self.device.thread_count)
        if bias is None:
            bias = torch.zeros(out_features)
        return LinearWeights(
            weight=out,
            bias=self.load_vector(packing.gather_rows(bias, row_indices)),
            out_features=out_features,
            format=format,
            input_scales=input_scales,
        )

    def allocate_kv_cache(self, block_count: int) -> Tensor:
        page_bytes = self.formats.kv.count_bytes(BLOCK_SIZE, self.padded_head_dim)
        page_length = page_bytes // self.kv_cache_dtype.itemsize
        layer_count = len(self.model_config.attention_layers)
        # Block-major in memory, so a new block faults in one huge page instead of one per layer.
        shape = (block_count, layer_count, self.heads.num_kv_heads, 2, page_length)
        return self._allocate_tensor(self.kv_cache_dtype, *shape).transpose(0, 1)

    def allocate_state_cache(self, config: DeltaNetConfig, state_count: int) -> DeltaNetStates:
        layout = delta_net.get_head_layout(config, head_index=0)
        recurrent_shape = (state_count, config.num_key_heads, layout.state_element_count)
        conv_shape = (
            state_count,
            config.num_key_heads,
            config.conv_kernel_size - 1,
            layout.conv_dim,
        )
        return DeltaNetStates(
            recurrent_states=self._allocate_tensor(torch.float32, *recurrent_shape),
            conv_states=self._allocate_tensor(self.device.dtype, *conv_shape),
        )

    def _allocate_tensor(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Return a zeroed tensor. Small tensors share a slab, so they too are on huge pages."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes > len(self.slab):
            self.slab = allocate_mmap(round_up(size_bytes, SLAB_BYTES))
        memory = self.slab[:size_bytes]
        self.slab = self.slab[round_up(size_bytes, ALIGNMENT_BYTES) :]
        return memory.view(dtype).view(shape)
