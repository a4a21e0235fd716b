"""Packs a weight matrix into the panels that the microkernel of tile.py reads."""

import torch
import torch.nn.functional as F
from torch import Tensor

from batchscope.backends.cpu.dot import ZERO_POINT_BY_BITS
from batchscope.backends.cpu.tile import PANEL_WIDTH
from batchscope.backends.cpu.vector import LANE_COUNT
from batchscope.backends.device import run_in_threads
from batchscope.model_config.formats import HADAMARD_SIZE, NumberFormat

# With chunks of this size, no temporary copy is large, and threads write to different huge pages.
PACK_CHUNK_BYTES = 2 << 20


def round_up(value: int, multiple: int = HADAMARD_SIZE) -> int:
    return -(-value // multiple) * multiple


def get_panel_row_indices(out_features: int, gated: bool) -> Tensor:
    """Return [panel, PANEL_WIDTH]: the matrix row in each panel column, or -1 for zero padding.

    A `gated` panel holds LANE_COUNT rows of the gate, then the matching rows of the up projection.
    """
    row_indices = torch.arange(out_features).view(2 if gated else 1, -1)
    row_indices = F.pad(row_indices, (0, -row_indices.shape[1] % PANEL_WIDTH), value=-1)
    return row_indices.unflatten(1, (-1, LANE_COUNT)).transpose(0, 1).reshape(-1, PANEL_WIDTH)


def get_panel_shape(format: NumberFormat, in_features: int) -> tuple[int, int]:
    """Return a panel's number of groups, and the 32-bit words per group, including any scales."""
    if format.is_quantized:
        group_count = format.pad_to_group(in_features) // format.group_size
    else:
        group_count = 1
    group_size = format.group_size or round_up(in_features)
    return group_count, format.count_bytes(PANEL_WIDTH, group_size) // 4


def gather_rows(values: Tensor, row_indices: Tensor) -> Tensor:
    """Return the rows of `values` at the flattened `row_indices`, with zeros for an index of -1."""
    rows = values.index_select(0, row_indices.flatten().clamp(min=0))
    if row_indices.min() < 0:
        rows[row_indices.flatten() < 0] = 0
    return rows


def pack_matrix(
    values: Tensor,
    scales: Tensor | None,
    row_indices: Tensor,
    format: NumberFormat,
    out: Tensor,
    thread_count: int,
) -> None:
    """Fill `out`, int32 [panel, group, word], from float `values`, or quantized `values` and their
    `scales`. `row_indices` comes from `get_panel_row_indices`."""
    panels_per_chunk = max(1, PACK_CHUNK_BYTES // out[0].nbytes)

    def pack_panels(first_panel: int) -> None:
        panels = out[first_panel : first_panel + panels_per_chunk]
        chunk_row_indices = row_indices[first_panel : first_panel + panels_per_chunk]
        panel_count, group_count, _ = panels.shape
        elements = gather_rows(values, chunk_row_indices)
        if scales is None:
            padding = -values.shape[1] % HADAMARD_SIZE
            elements = F.pad(elements.to(getattr(torch, format.name)), (0, padding))
        else:
            scale_word_count = PANEL_WIDTH // 2
            column_scales = gather_rows(scales, chunk_row_indices)
            column_scales = column_scales.view(panel_count, PANEL_WIDTH, group_count).mT
            panels[..., :scale_word_count].view(scales.dtype).copy_(column_scales)
            panels = panels[..., scale_word_count:]
            elements = elements.view(torch.uint8)
            elements += ZERO_POINT_BY_BITS[format.bits]
        words = elements.view(torch.int32)
        if format.bits == 4:  # a word's low nibbles hold four elements, its high nibbles the next
            words = words[:, ::2] | words[:, 1::2] << 4
        # [panel, column, group, depth] -> [panel, group, depth, column]
        words = words.view(panel_count, PANEL_WIDTH, group_count, -1).permute(0, 2, 3, 1)
        panels.unflatten(2, (-1, PANEL_WIDTH)).copy_(words)

    run_in_threads(pack_panels, range(0, len(out), panels_per_chunk), thread_count)
