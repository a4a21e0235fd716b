"""Sends each matmul to the kernel that the tuner chose for its matrix and row count."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from batchscope.backends.base import LinearWeights
from batchscope.backends.cuda import tuning
from batchscope.backends.cuda.device import CudaDevice
from batchscope.backends.cuda.matmul import MatmulKernel, TritonMatmul, get_output_size
from batchscope.backends.cuda.tuning import MatmulShape
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepLimits


class MatmulDispatcher:
    """Holds, for each matmul shape of the model, a kernel for each power of two of rows."""

    def __init__(
        self,
        device: CudaDevice,
        model_config: ModelConfig,
        formats: ModelFormats,
        step_limits: StepLimits,
    ) -> None:
        self.kernels: dict[MatmulShape, list[MatmulKernel]] = {}
        for matmul_shape in list_matmul_shapes(model_config, formats):
            max_row_count = (
                step_limits.max_logit_rows if matmul_shape.is_lm_head else step_limits.max_tokens
            )
            self.kernels[matmul_shape] = tuning.select_kernels(device, matmul_shape, max_row_count)
        self.is_warming_up = False
        self.loaded_variants: set[tuple[MatmulShape, MatmulKernel, int | None]] = set()

    def run_matmul(
        self, x: Tensor, matrix: LinearWeights, gated: bool = False, out: Tensor | None = None
    ) -> Tensor:
        """`out` is given only for the output head, which writes float32."""
        row_count, in_features = x.shape
        matmul_shape = MatmulShape(
            out_features=matrix.out_features,
            in_features=in_features,
            format=matrix.format,
            has_bias=matrix.bias is not None,
            gated=gated,
            is_lm_head=out is not None,
        )
        kernel = self.kernels[matmul_shape][(row_count - 1).bit_length()]
        if self.is_warming_up:
            # One compiled Triton kernel serves all row counts. cuBLASLt selects by row count.
            variant = (
                matmul_shape,
                kernel,
                None if isinstance(kernel, TritonMatmul) else row_count,
            )
            if variant in self.loaded_variants:
                output_size = get_output_size(matrix, gated)
                return x.new_empty(row_count, output_size) if out is None else out
            self.loaded_variants.add(variant)
        return kernel(x, matrix, gated, out)

    @contextlib.contextmanager
    def skip_loaded_kernels(self) -> Iterator[None]:
        """For the warm-up before a graph capture, whose only purpose is to load kernels. Within
        this context, a matmul whose kernel is already loaded returns uninitialized memory."""
        self.is_warming_up = True
        try:
            yield
        finally:
            self.is_warming_up = False


def list_matmul_shapes(model_config: ModelConfig, formats: ModelFormats) -> list[MatmulShape]:
    """The model's distinct matmuls, except those of routed experts."""
    matrices = [matrix for layer in model_config.layers for matrix in layer.linears]
    matmul_shapes = (
        MatmulShape(
            out_features=matrix.out_features,
            in_features=matrix.in_features,
            format=matrix.get_weight_format(formats),
            has_bias=matrix.has_bias,
            gated=matrix.is_gated,
            is_lm_head=matrix.is_vocab_table,
        )
        for matrix in (*matrices, model_config.lm_head)
        if matrix.num_experts == 1
    )
    return list(dict.fromkeys(matmul_shapes))
