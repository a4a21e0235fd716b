"""The decoder's ops as kernel launches. After warm-up, no op synchronizes with the device."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from batchscope.backends.base import (
    Backend,
    DeltaNetStates,
    DeltaNetWeights,
    LinearWeights,
    QkNormWeights,
)
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cuda import attention, delta_net, moe, quantized, rowwise, sampler
from batchscope.backends.cuda.buckets import round_up_to_bucket
from batchscope.backends.cuda.device import CudaDevice
from batchscope.backends.cuda.dispatch import MatmulDispatcher
from batchscope.backends.cuda.graphs import CudaGraphRunner, GraphInputs
from batchscope.backends.cuda.split_kv import PARTITION_TOKENS, TASK_FIELD_COUNT, SplitKvPartitioner
from batchscope.backends.quantization import QuantizedMatrix
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats, NumberFormat
from batchscope.model_config.layers import DeltaNetConfig, MoeConfig
from batchscope.model_config.workload import StepLimits

ATTENTION_PROGRAMS_PER_SM = 4  # two resident at a time, and a second wave to balance the load
LARGE_MATRIX_ELEMENTS = 1 << 23  # excludes the experts' matrices, of which there are thousands
MAX_PARTIALS_MEMORY_FRACTION = 1 / 128  # of GPU memory, for split-KV attention's partial results


class CudaBackend(Backend[GraphInputs]):
    """Runs each step's forward pass as one CUDA graph."""

    name = "cuda"
    device: CudaDevice

    def __init__(
        self,
        device: CudaDevice,
        model_config: ModelConfig,
        formats: ModelFormats,
        step_limits: StepLimits,
    ) -> None:
        super().__init__(device, model_config, formats, step_limits)
        gpu = device.gpu
        self.kernel_variant = f"sm_{gpu.compute_capability}"
        self.matmul_dispatcher = MatmulDispatcher(device, model_config, formats, step_limits)
        self.stored_head_dim = formats.kv.pad_to_group(self.heads.head_dim)
        self.padded_head_dim = max(16, next_power_of_2(self.stored_head_dim))
        self.attention_tile = attention.AttentionTileConfig.from_gpu(
            gpu, device.dtype, self.heads.queries_per_kv_head, self.padded_head_dim, formats.kv
        )
        tile_tokens = self.attention_tile.block_m // self.heads.queries_per_kv_head
        target_task_count = cdiv(ATTENTION_PROGRAMS_PER_SM * gpu.sm_count, self.heads.num_kv_heads)
        floats_per_head = self.padded_head_dim + attention.PARTIAL_STATS_FLOATS
        floats_per_partial = self.heads.num_query_heads * floats_per_head
        max_split_row_count = min(step_limits.max_tokens, target_task_count * tile_tokens)
        max_partitions_per_row = cdiv(step_limits.max_context_tokens, PARTITION_TOKENS)
        max_partials_bytes = int(MAX_PARTIALS_MEMORY_FRACTION * gpu.memory_bytes)
        max_partial_count = min(
            max_split_row_count * max_partitions_per_row,
            max_partials_bytes // (torch.float32.itemsize * floats_per_partial),
        )
        self.attention_partials = torch.empty(
            max_partial_count, floats_per_partial, device=device.device_type
        )
        self.graph_runner = CudaGraphRunner(
            device,
            step_limits,
            SplitKvPartitioner(tile_tokens, target_task_count, max_partial_count),
            has_recurrent_layers=model_config.delta_net_layer_count > 0,
            warm_up_context=self.matmul_dispatcher.skip_loaded_kernels,
        )
        self.tokens_per_expert = self.active_expert_count.new_zeros(
            max(linear.num_experts for linear in model_config.linears)
        )
        self.logits_buffer = torch.empty(
            round_up_to_bucket(step_limits.max_logit_rows),
            model_config.vocab_size,
            device=device.device_type,
        )

    def quantize_weight(self, weight: Tensor, format: NumberFormat) -> QuantizedMatrix:
        # A long-lived tensor that is allocated from the cached block of a freed temporary would
        # keep all of that block reserved.
        is_large = weight.numel() >= LARGE_MATRIX_ELEMENTS
        if is_large:
            self.device.release_memory()
        matrix = super().quantize_weight(weight, format)
        if is_large:
            self.device.release_memory()
        return matrix._replace(
            quantized_values=quantized.pack_quantized(matrix.quantized_values, format)
        )

    def warm_up(self, forward: Callable[[GraphInputs], Tensor]) -> None:
        self.graph_runner.capture_all(forward)

    def run_forward(self, forward: Callable[[GraphInputs], Tensor], batch: ForwardBatch) -> Tensor:
        self.graph_runner.run_forward(forward, self.resolve_token_ids(batch.token_ids), batch)
        return self.logits_buffer[: len(batch.logit_indices)]

    def sample(self, logits: Tensor, sampling_metadata: np.ndarray) -> Tensor:
        row_count, vocab_size = logits.shape
        logits = logits.contiguous()
        group_count = cdiv(vocab_size, sampler.GROUP_TOKENS)
        metadata = self.device.upload(sampling_metadata)
        group_max = logits.new_empty(row_count, group_count)
        group_mass = logits.new_empty(row_count, group_count)
        candidates = logits.new_empty(row_count, group_count, dtype=torch.int32)
        token_ids = candidates.new_empty(row_count)
        sampler.summarize_groups_kernel[row_count, cdiv(group_count, sampler.GROUPS_PER_PROGRAM)](
            logits, metadata, group_max, group_mass, VOCAB_SIZE=vocab_size, num_warps=4
        )
        sampler.sample_kernel[(row_count,)](
            logits,
            metadata,
            group_max,
            group_mass,
            candidates,
            token_ids,
            VOCAB_SIZE=vocab_size,
            BLOCK_GROUPS=max(2, next_power_of_2(group_count)),
            num_warps=16,
        )
        return token_ids

    def embed(self, embedding: LinearWeights, inputs: GraphInputs) -> Tensor:
        if embedding.scales is None:
            return F.embedding(inputs.token_ids, embedding.weight).float()
        row_count = len(inputs.token_ids)
        hidden_size = self.model_config.hidden_size
        out = torch.empty(row_count, hidden_size, device=self.device.device_type)
        rowwise.embed_kernel[(row_count,)](
            inputs.token_ids,
            embedding.weight,
            embedding.scales,
            out,
            HIDDEN_SIZE=hidden_size,
            GROUP_SIZE=embedding.format.group_size,
            BLOCK_SIZE=next_power_of_2(hidden_size),
            num_warps=8,
        )
        return out

    def add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor
    ) -> Tensor:
        row_count, hidden_size = residual.shape
        out = torch.empty_like(residual, dtype=self.device.dtype)
        rowwise.add_rms_norm_kernel[(row_count,)](
            residual,
            out if hidden_states is None else hidden_states,  # `out` is an unused placeholder
            weight,
            out,
            EPS=self.model_config.rms_norm_eps,
            HIDDEN_SIZE=hidden_size,
            BLOCK_SIZE=next_power_of_2(hidden_size),
            HAS_HIDDEN_STATES=hidden_states is not None,
            num_warps=8,
        )
        return out

    def linear(self, x: Tensor, matrix: LinearWeights) -> Tensor:
        return self.matmul_dispatcher.run_matmul(x, matrix)

    def swiglu(self, x: Tensor, gate_up: LinearWeights) -> Tensor:
        return self.matmul_dispatcher.run_matmul(x, gate_up, gated=True)

    def attention(
        self,
        qkv: Tensor,
        qk_norms: QkNormWeights | None,
        key_bias: Tensor | None,
        cos_sin_cache: Tensor,
        kv_cache: Tensor,
        inputs: GraphInputs,
        sliding_window: int | None = None,
        gated: bool = False,
    ) -> Tensor:
        heads = self.heads
        row_count = len(qkv)
        head_constants = {
            "HEADS_PER_ROW": qkv.shape[1] // heads.head_dim,
            "NUM_KV_HEADS": heads.num_kv_heads,
            "QUERIES_PER_KV_HEAD": heads.queries_per_kv_head,
            "HEAD_DIM": heads.head_dim,
            "STORED_HEAD_DIM": self.stored_head_dim,
            "PADDED_HEAD_DIM": self.padded_head_dim,
        }
        out = qkv.new_empty(row_count, heads.num_query_heads * heads.head_dim)
        rotated = None  # the Hadamard-transformed queries, and then the attention output
        bias_coefficients = None
        if self.formats.kv.is_quantized:
            rotated = qkv.new_empty(row_count, heads.num_query_heads * self.stored_head_dim)
            if key_bias is not None:
                # The bias's term in a score is large, and needs float16's extra mantissa bits.
                dtype = torch.float16 if qkv.dtype == torch.bfloat16 else qkv.dtype
                bias_coefficients = torch.empty_like(rotated, dtype=dtype)
        # Without `qk_norms`, the kernel is given placeholders that it does not read.
        query_norm, key_norm = qk_norms or (cos_sin_cache, cos_sin_cache)
        rowwise.rope_and_cache_kernel[row_count, heads.num_kv_heads](
            qkv,
            inputs.positions,
            inputs.slot_mapping,
            cos_sin_cache,
            query_norm,
            key_norm,
            kv_cache,
            key_bias,
            rotated,
            bias_coefficients,
            EPS=self.model_config.rms_norm_eps,
            HAS_QK_NORM=qk_norms is not None,
            BLOCK_HEADS=next_power_of_2(heads.queries_per_kv_head + 2),
            num_warps=2 if rotated is None else 8,
            **head_constants,
        )
        tile = self.attention_tile if key_bias is None else self.attention_tile.with_rope()
        task_count = len(inputs.attention_tasks) // TASK_FIELD_COUNT
        attention.paged_attention_kernel[heads.num_kv_heads, task_count](
            qkv,
            kv_cache,
            inputs.attention_tasks,
            inputs.block_tables,
            inputs.first_partial_indices,
            self.attention_partials,
            out if rotated is None else rotated,
            None if key_bias is None else cos_sin_cache,
            bias_coefficients,
            SOFTMAX_SCALE=math.log2(math.e) / math.sqrt(heads.head_dim),
            IS_KV_QUANTIZED=rotated is not None,
            SLIDING_WINDOW=sliding_window or 0,
            BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            **head_constants,
        )
        attention.merge_partitions_kernel[row_count, heads.num_kv_heads](
            inputs.positions,
            inputs.first_partial_indices,
            self.attention_partials,
            out,
            rotated,
            qkv if gated else None,
            SLIDING_WINDOW=sliding_window or 0,
            BLOCK_HEADS=next_power_of_2(heads.queries_per_kv_head),
            num_warps=4,
            **head_constants,
        )
        return out

    def delta_net(
        self,
        x: Tensor,
        config: DeltaNetConfig,
        weights: DeltaNetWeights,
        states: DeltaNetStates,
        inputs: GraphInputs,
    ) -> Tensor:
        return delta_net.run_delta_net(
            x, config, weights, states, inputs, self.model_config.rms_norm_eps
        )

    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        config: MoeConfig,
        gate_up: LinearWeights,
        down: LinearWeights,
        shared_output: Tensor | None,
        inputs: GraphInputs,
    ) -> Tensor:
        tiling = moe.select_expert_tiling(self.device.gpu, self.device.dtype, gate_up.format)
        routing = moe.route_tokens(
            router_logits,
            config,
            inputs.slot_mapping,
            self.tokens_per_expert,
            self.active_expert_count,
        )
        intermediate = routing.run_matmul(tiling, x, gate_up, gated=True)
        expert_outputs = routing.run_matmul(tiling, intermediate, down, gated=False)
        return routing.combine_outputs(expert_outputs, shared_output)

    def compute_logits(self, x: Tensor, lm_head: LinearWeights, inputs: GraphInputs) -> Tensor:
        selected_rows = x.index_select(0, inputs.logit_indices)
        return self.matmul_dispatcher.run_matmul(
            selected_rows, lm_head, out=self.logits_buffer[: len(selected_rows)]
        )
