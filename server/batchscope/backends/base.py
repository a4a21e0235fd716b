"""The interface of the ops that the decoder calls.

Every op must be batch-invariant: a row's result may not depend, even in its last bit, on which
other rows are in the batch. The reference backend is exempt, because it favors simplicity.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchscope.backends.batch import ForwardBatch
from batchscope.backends.device import Device
from batchscope.backends.masks import TokenBitmasks
from batchscope.backends.quantization import QuantizedMatrix, quantize_matrix
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats, NumberFormat
from batchscope.model_config.layers import DeltaNetConfig, MoeConfig
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

L2_EPS = 1e-6  # added under the square root in the L2 norm of DeltaNet's queries and keys
PROBE_MATRIX_SIZE = {"cpu": 1024, "cuda": 8192}


class LinearWeights(NamedTuple):
    """A linear layer's tensors on the device."""

    weight: Tensor  # in a backend-specific layout
    bias: Tensor | None
    out_features: int
    format: NumberFormat
    # Both as in `QuantizedMatrix`, unless the backend packs them into `weight`.
    scales: Tensor | None = None
    input_scales: Tensor | None = None


class QkNormWeights(NamedTuple):
    """The weights of the per-head RMSNorm of queries and keys."""

    query: Tensor
    key: Tensor


class DeltaNetWeights(NamedTuple):
    """A DeltaNet layer's parameters other than its matrices, each from `Backend.load_vector`."""

    conv_weight: Tensor  # [conv_kernel_size, conv_dim], flattened; the newest token's row is last
    decay_rates: Tensor  # per value head: -exp(A_log)
    decay_biases: Tensor  # per value head: dt_bias
    norm_weight: Tensor  # [value_head_dim]


class DeltaNetStates(NamedTuple):
    """One DeltaNet layer's state cache. The layout within one state is backend-specific."""

    recurrent_states: Tensor  # float32 [state, value head, key_head_dim, value_head_dim]
    conv_states: Tensor  # [state, conv_kernel_size - 1, conv_dim]: past inputs, oldest first


class CeilingProbes(NamedTuple):
    """Microbenchmarks that saturate the device, for measuring its roofline ceilings."""

    read_memory: Callable[[], int]  # returns the bytes that it read
    run_matmul: Callable[[], int]  # returns its FLOPs
    # Returns its FLOPs. Set only if attention uses different instructions from `run_matmul`.
    run_attention_matmul: Callable[[], int] | None = None


class Backend[Inputs](ABC):
    """The decoder's ops on one device. `Inputs` is a batch in the form that these ops take."""

    name: str
    kernel_variant = ""  # the code path that was selected for this processor
    attention_seconds: float | None = None  # of the last step, if the backend can measure it

    def __init__(
        self,
        device: Device,
        model_config: ModelConfig,
        formats: ModelFormats,
        step_limits: StepLimits,
    ) -> None:
        float_formats = [formats.activations]
        float_formats += [
            format for format in (formats.weights, formats.kv) if not format.is_quantized
        ]
        if any(format.name != device.dtype_name for format in float_formats):
            raise ValueError(
                f"The {self.name} backend in {device.dtype_name} cannot run {formats}."
            )
        self.device = device
        self.model_config = model_config
        self.formats = formats
        self.step_limits = step_limits
        self.heads = model_config.heads
        # An 8-bit cache has the dtype of its scales, so that it too can be filled with NaN.
        self.kv_cache_dtype = torch.bfloat16 if formats.kv.is_quantized else device.dtype
        self.last_sampled_token_ids = torch.zeros(
            step_limits.max_sequences, dtype=torch.int32, device=device.device_type
        )
        self.active_expert_count = torch.zeros(1, dtype=torch.int32, device=device.device_type)

    # Loading

    def load_vector(self, values: Tensor) -> Tensor:
        """Returns a float32 copy of `values` on the device."""
        return values.to(self.device.device_type, torch.float32, copy=True)

    def load_matrix(
        self, weight: Tensor, bias: Tensor | None, format: NumberFormat
    ) -> LinearWeights:
        """Copies `weight` and `bias` to the device, and quantizes `weight` if `format` says so."""

        def copy_to_device(values: Tensor) -> Tensor:
            return values.to(self.device.device_type, self.device.dtype, copy=True)

        bias = None if bias is None else copy_to_device(bias)
        if not format.is_quantized:
            return LinearWeights(
                weight=copy_to_device(weight), bias=bias, out_features=len(weight), format=format
            )
        quantized = self.quantize_weight(weight, format)
        return LinearWeights(
            weight=quantized.quantized_values,
            bias=bias,
            out_features=len(weight),
            format=format,
            scales=quantized.scales,
            input_scales=quantized.input_scales,
        )

    def load_gated_matrix(
        self, gate_up: Tensor, bias: Tensor | None, format: NumberFormat
    ) -> LinearWeights:
        """Loads a matrix for `swiglu`. `gate_up` has the gate's rows, then the up projection's."""
        return self.load_matrix(gate_up, bias, format)

    def load_expert_matrices(
        self, weights: Iterable[Tensor], expert_count: int, format: NumberFormat, gated: bool
    ) -> LinearWeights:
        """Loads `expert_count` matrices without bias for `fused_moe`, reading one at a time.

        Each tensor of the result is that of a single matrix, with the expert as a new first
        dimension."""
        load = self.load_gated_matrix if gated else self.load_matrix
        stacked_tensors: dict[str, Tensor] = {}
        for expert_index, weight in enumerate(weights):
            matrix = load(weight, None, format)
            for field_name in ("weight", "scales", "input_scales"):
                tensor = getattr(matrix, field_name)
                if tensor is None:
                    continue
                if expert_index == 0:
                    stacked_tensors[field_name] = tensor.new_empty(expert_count, *tensor.shape)
                stacked_tensors[field_name][expert_index] = tensor
        return matrix._replace(**stacked_tensors)  # type: ignore[arg-type]

    def quantize_weight(self, weight: Tensor, format: NumberFormat) -> QuantizedMatrix:
        return quantize_matrix(
            weight.to(self.device.device_type),
            format,
            use_hadamard=self.formats.should_rotate(format),
            thread_count=self.device.thread_count if self.device.device_type == "cpu" else 1,
        )

    def allocate_kv_cache(self, block_count: int) -> Tensor:
        """Returns an uninitialized [layer, block, KV head, keys or values, page element] tensor.

        The byte layout of an 8-bit page is backend-specific."""
        page_bytes = self.formats.kv.count_bytes(BLOCK_SIZE, self.heads.head_dim)
        page_element_count = page_bytes // self.kv_cache_dtype.itemsize
        layer_count = len(self.model_config.attention_layers)
        shape = (layer_count, block_count, self.heads.num_kv_heads, 2, page_element_count)
        return torch.empty(shape, dtype=self.kv_cache_dtype, device=self.device.device_type)

    def allocate_state_cache(self, config: DeltaNetConfig, state_count: int) -> DeltaNetStates:
        """Returns `state_count` uninitialized states for one DeltaNet layer."""
        shape = (state_count, config.num_value_heads, config.key_head_dim, config.value_head_dim)
        recurrent_states = torch.empty(shape, device=self.device.device_type)
        conv_states = recurrent_states.new_empty(
            state_count, config.conv_kernel_size - 1, config.conv_dim, dtype=self.device.dtype
        )
        return DeltaNetStates(recurrent_states, conv_states)

    def estimate_workspace_bytes(self) -> int:
        """The memory to leave free for the largest step's activations, logits and CUDA graphs."""
        model_config = self.model_config
        hidden_size = model_config.hidden_size
        max_intermediate_size = max(layer.mlp.intermediate_size for layer in model_config.layers)
        bytes_per_token = 16 * (hidden_size + max_intermediate_size)
        if moe_config := model_config.moe_config:
            bytes_per_expert = 8 * (hidden_size + moe_config.intermediate_size)
            bytes_per_token += moe_config.num_experts_per_token * bytes_per_expert
        bytes_per_token += 8 * max(
            (layer.linears[0].out_features for layer in model_config.delta_net_layers), default=0
        )
        activation_bytes = self.step_limits.max_tokens * bytes_per_token
        logit_bytes = 16 * self.step_limits.max_logit_rows * model_config.vocab_size
        graph_bytes = 1 << 30 if self.device.device_type == "cuda" else 0
        return activation_bytes + logit_bytes + graph_bytes

    # A step

    @abstractmethod
    def run_forward(self, forward: Callable[[Inputs], Tensor], batch: ForwardBatch) -> Tensor:
        """Runs `forward` on `batch`, and returns float32 logits that are valid until the next call.

        `forward` must be the same function at every call."""

    @abstractmethod
    def sample(self, logits: Tensor, sampling_metadata: np.ndarray) -> Tensor:
        """Returns one int32 token id for each row of `logits`, by that row's `SamplingMetadata`."""

    def sample_masked(
        self, logits: Tensor, sampling_metadata: np.ndarray, masks: TokenBitmasks
    ) -> Tensor:
        """Like `sample`, among the tokens that `masks` allows. May modify `logits`."""
        masks.apply_to_logits(logits, self.device)
        return self.sample(logits, sampling_metadata)

    def record_forward(self, forward: Callable[[Inputs], Tensor]) -> None:  # noqa: B027
        """Lets the backend trace `forward`, once the KV cache exists and before `run_forward`."""

    def warm_up(self, forward: Callable[[Inputs], Tensor]) -> None:  # noqa: B027
        """Does the one-time work that would otherwise delay the first step of each size."""

    def resolve_token_ids(self, token_ids: np.ndarray) -> Tensor:
        """Uploads `token_ids`, and replaces each placeholder -1 - i with the previous step's i-th
        sampled token id, which the host has not yet seen."""
        uploaded_ids = self.device.upload(token_ids)
        if token_ids.min() >= 0:
            return uploaded_ids
        sampled_indices = (-1 - uploaded_ids).clamp(min=0)
        sampled_ids = self.last_sampled_token_ids[sampled_indices].clamp(min=0)
        return torch.where(uploaded_ids < 0, sampled_ids, uploaded_ids)

    # The decoder's ops

    @abstractmethod
    def embed(self, embedding: LinearWeights, inputs: Inputs) -> Tensor:
        """Returns the embeddings of the batch's tokens, as the float32 residual stream."""

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor
    ) -> Tensor:
        """Adds `hidden_states` to `residual` in place, and returns the RMSNorm of the sum."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: LinearWeights) -> Tensor:
        """Returns x @ weight.T + bias."""

    @abstractmethod
    def swiglu(self, x: Tensor, gate_up: LinearWeights) -> Tensor:
        """Returns silu(x @ gate) * (x @ up)."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        qk_norms: QkNormWeights | None,
        key_bias: Tensor | None,
        cos_sin_cache: Tensor,
        kv_cache: Tensor,
        inputs: Inputs,
        sliding_window: int | None = None,
        gated: bool = False,
    ) -> Tensor:
        """Applies `qk_norms` and RoPE, writes keys and values to `kv_cache`, and returns the
        output of causal attention. May modify `qkv`.

        `key_bias` is the bias that the keys in `qkv` include, if an 8-bit cache is to store the
        keys without it. With `sliding_window`, the query at position p attends only to positions
        p - sliding_window + 1 to p. If `gated`, the values in a row of `qkv` are followed by one
        gate for each output element, and the output is multiplied by sigmoid(gate)."""

    @abstractmethod
    def delta_net(
        self,
        x: Tensor,
        config: DeltaNetConfig,
        weights: DeltaNetWeights,
        states: DeltaNetStates,
        inputs: Inputs,
    ) -> Tensor:
        """Gated DeltaNet between its input and output projections. Updates `states`, and returns
        [rows, num_value_heads * value_head_dim].

        A row of `x` is q, k, v (together, the `conv_dim` channels), z, b and a. The channels, in
        the device's dtype, go through the causal convolution and silu. Each head's q and k are
        divided by sqrt(sum of squares + L2_EPS), and q also by sqrt(key_head_dim). Value head h
        uses key head h // values_per_key_head. Then for each token in order, in float32:

            S = S * exp(decay_rate * softplus(a + decay_bias))
            S = S + outer(k, sigmoid(b) * (v - k @ S))
            result = RMSNorm(q @ S) * norm_weight * silu(z)

        `ForwardBatch.build_recurrence_tables` gives the indices into `states`. A sequence starts
        from its source state, or from zeros, and writes its final state to its target, which is
        usually the same index. Sequences may share a source. A state that one sequence writes is
        neither read nor written by another."""

    @abstractmethod
    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        config: MoeConfig,
        gate_up: LinearWeights,
        down: LinearWeights,
        shared_output: Tensor | None,
        inputs: Inputs,
    ) -> Tensor:
        """Returns the output of a mixture of SwiGLU experts, in the same form as `linear` does.

        Each row is routed to the `config.num_experts_per_token` experts with the highest of its
        first `config.num_experts` router logits; ties go to the lower expert index. The experts'
        outputs are summed in float32, weighted by the softmax of those logits: over the selected
        experts if `config.norm_topk_prob`, and otherwise over all. `shared_output`, the shared
        expert's output, is added with the sigmoid of one more logit as its weight. A row of NaN
        gives NaN, and affects no other row.

        Adds the number of distinct selected experts to `active_expert_count`, ignoring padding."""

    @abstractmethod
    def compute_logits(self, x: Tensor, lm_head: LinearWeights, inputs: Inputs) -> Tensor:
        """Returns float32 logits for the rows of `x` at the batch's `logit_indices`."""

    # Ceilings

    def create_probes(self) -> CeilingProbes:
        device_type = self.device.device_type
        matrix_size = PROBE_MATRIX_SIZE[device_type]
        buffer = torch.ones(matrix_size << 16, device=device_type)
        matrix = torch.randn(matrix_size, matrix_size, dtype=self.device.dtype, device=device_type)

        def read_memory() -> int:
            buffer.sum()
            return buffer.nbytes

        def run_matmul() -> int:
            matrix @ matrix.T
            return 2 * matrix_size**3

        return CeilingProbes(read_memory, run_matmul)
