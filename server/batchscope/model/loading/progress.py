"""A progress bar for quantizing weights as they are loaded."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from batchscope.backends.base import Backend
from batchscope.model.loading.checkpoint import WeightReader


class ProgressTrackingWeights(NamedTuple):
    """A WeightReader that advances `progress_bar` by the element count of each matrix read."""

    base: WeightReader
    progress_bar: tqdm

    def get_tensor(self, name: str, *size: int) -> Tensor:
        tensor = self.base.get_tensor(name, *size)
        is_matrix = len(size) == 2
        self.progress_bar.update(tensor.numel() if is_matrix else 0)
        return tensor

    def finish_loading(self) -> None:
        self.base.finish_loading()


@contextlib.contextmanager
def track_loading_progress(weights: WeightReader, backend: Backend) -> Iterator[WeightReader]:
    """Yields `weights` with a progress bar. The bar is hidden unless `backend` quantizes weights,
    because floating-point weights are only copied."""
    # tqdm's default lock is a multiprocessing semaphore, which starts a resource tracker process.
    tqdm.set_lock(threading.RLock())
    with tqdm(
        desc=f"Quantizing to {backend.formats.weights.name}",
        total=sum(linear.weight_count for linear in backend.model_config.linears),
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        mininterval=0.1 if sys.stderr.isatty() else 10,  # a log file keeps every update
        disable=not backend.formats.weights.is_quantized,
    ) as progress_bar:
        yield ProgressTrackingWeights(weights, progress_bar)
