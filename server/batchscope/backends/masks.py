"""The tokens that a step's grammars allow: one bit per token, lowest first, in 32-bit words."""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from batchscope.backends.device import Device

BYTE_TO_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# For each value of a bitmask byte, the logit biases of its eight tokens.
BYTE_TO_LOGIT_BIASES = np.where(BYTE_TO_BITS, 0, -np.inf).astype(np.float32)


class TokenBitmasks(NamedTuple):
    """The bitmasks of those rows of the logits that have a grammar."""

    row_indices: np.ndarray  # into the logits
    bitmasks: np.ndarray  # uint8 [len(row_indices), bytes]

    @classmethod
    def from_rows(cls, bitmasks_by_row: dict[int, bytearray]) -> Self:
        bitmasks = np.frombuffer(bytearray().join(bitmasks_by_row.values()), np.uint8)
        return cls(
            row_indices=np.array(list(bitmasks_by_row)),
            bitmasks=bitmasks.reshape(len(bitmasks_by_row), -1),
        )

    def apply_to_logits(self, logits: Tensor, device: Device) -> None:
        """Adds -inf to disallowed logits in place. The bits are expanded after the upload."""
        bias_table = device.upload(BYTE_TO_LOGIT_BIASES)
        biases = bias_table.index_select(0, device.upload(self.bitmasks.ravel()).int())
        biases = biases.view(len(self.row_indices), -1)[:, : logits.shape[1]]
        logits.index_add_(0, device.upload(self.row_indices), biases)

    def get_row_addresses(self, row_count: int) -> np.ndarray:
        """Returns the host address of each row's bitmask, or 0 for a row that has none."""
        addresses = np.zeros(row_count, np.int64)
        byte_offsets = self.bitmasks.strides[0] * np.arange(len(self.row_indices))
        addresses[self.row_indices] = self.bitmasks.ctypes.data + byte_offsets
        return addresses
