"""The decoder's ops for the CPU. Each is recorded instead of run: it appends to the op list."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numba.core.dispatcher import Dispatcher
from torch import Tensor

from batchscope.backends.base import (
    CeilingProbes,
    DeltaNetStates,
    DeltaNetWeights,
    LinearWeights,
    QkNormWeights,
)
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.cpu import (
    attention,
    delta_net,
    kv_write,
    matmul,
    moe,
    packing,
    rowwise,
    sampler,
)
from batchscope.backends.cpu import operands as ops
from batchscope.backends.cpu.dot import ACCUMULATE_INT4_IN_INT16, INTEGER_DOT_NAME
from batchscope.backends.cpu.kv_prefetch import PREFETCH_LIST_WORDS
from batchscope.backends.cpu.packing import round_up
from batchscope.backends.cpu.pages import TILE_TOKENS
from batchscope.backends.cpu.quantized import TRAILER_BYTES
from batchscope.backends.cpu.recorder import OpRecorder
from batchscope.backends.cpu.shared_prefix import find_shared_prefix_groups
from batchscope.backends.cpu.storage import SLAB_BYTES, CpuStorage, allocate_mmap
from batchscope.backends.cpu.tasks import StepContext, compile_task
from batchscope.backends.cpu.thread_pool import ThreadPool
from batchscope.backends.cpu.tile import PANEL_WIDTH, TILE_HEIGHT
from batchscope.backends.cpu.vector import HAS_NATIVE_BFLOAT16, LANE_COUNT
from batchscope.backends.device import Device
from batchscope.backends.masks import TokenBitmasks
from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import FLOAT_FORMATS, INT8, ModelFormats, NumberFormat
from batchscope.model_config.layers import DeltaNetConfig, MoeConfig
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import BLOCK_SIZE

FLOAT32 = FLOAT_FORMATS["float32"]
# The ops whose time counts as `attention_seconds`.
MIXER_OP_KINDS = (ops.OP_ROPE_AND_CACHE, ops.OP_ATTENTION, ops.OP_DELTA_NET)
# Waking a worker thread takes longer than sampling a row.
MAX_SINGLE_THREADED_SAMPLE_ROWS = 2
PROBE_COLUMN_BITS = 4096  # per panel column, which makes panels of 16 KB with AVX-512
PROBE_ROW_COUNT = 4096
PROBE_TASKS_PER_THREAD = 16


def _make_matmul_operands(x: Tensor, matrix: LinearWeights, out: Tensor) -> ops.MatmulOperands:
    panel_count, group_count, words_per_group = matrix.weight.shape[-3:]
    return ops.MatmulOperands(
        weight=matrix.weight,
        panel_count=panel_count,
        panel_bytes=4 * group_count * words_per_group,
        group_count=group_count,
        depth=words_per_group // PANEL_WIDTH,  # rounds down past the half row of scales
        x=x,
        bias=matrix.bias,
        out=out,
        out_stride=out.stride(0),
    )


def _describe_kernel_variant(formats: ModelFormats) -> str:
    """Return the vector width, and the dot product instructions that `formats` use on this CPU."""
    stored_formats = (formats.weights, formats.kv)
    dot_names = []
    if HAS_NATIVE_BFLOAT16 and FLOAT_FORMATS["bfloat16"] in stored_formats:
        dot_names.append("BF16")
    if INTEGER_DOT_NAME and any(format.is_quantized for format in stored_formats):
        dot_names.append(INTEGER_DOT_NAME)
    description = f"{32 * LANE_COUNT}-bit vectors"
    if dot_names:
        description += f" with {' and '.join(dot_names)} dot products"
    return description


class CpuBackend(CpuStorage):
    """Records the forward pass once as an op list, and replays it on a thread pool at each step."""

    name = "cpu"

    def __init__(
        self,
        device: Device,
        model_config: ModelConfig,
        formats: ModelFormats,
        step_limits: StepLimits,
    ) -> None:
        super().__init__(device, model_config, formats, step_limits)
        if formats.weights.is_quantized and not formats.use_integer_matmul:
            raise ValueError("The cpu backend multiplies quantized weights only as integers.")
        # The format of the activations that matmuls read: see `vector.make_input_pointer`.
        self.activation_format = formats.activations if HAS_NATIVE_BFLOAT16 else FLOAT32
        self.activation_dtype: torch.dtype = getattr(torch, self.activation_format.name)
        self.kernel_variant = _describe_kernel_variant(formats)
        self.rope_panels: dict[int, Tensor] = {}  # by the address of the cos/sin cache
        self.sliding_window = model_config.sliding_window or ops.NO_WINDOW
        self.has_recurrent_layers = bool(model_config.delta_net_layers)
        # The op list holds the addresses of these two arrays, so each step fills them in place.
        self.recurrence_table = np.empty((step_limits.max_tokens, 4), np.int32)
        self.snapshot_indices = np.empty(step_limits.max_tokens, np.int32)
        workspace = self._allocate_tensor(
            torch.float32, device.thread_count, self._count_workspace_floats()
        )
        self.thread_pool = ThreadPool(workspace.numpy())

    def record_forward(self, forward: Callable[[None], Tensor]) -> None:
        self.recorder = OpRecorder()
        with self.recorder:
            self.logits_buffer = forward(None)
        self.op_list = np.array(self.recorder.encoded_ops, np.int64)
        op_kinds = self.op_list[:, ops.OP_KIND_COLUMN]
        self.mixer_op_indices = np.flatnonzero(np.isin(op_kinds, MIXER_OP_KINDS))

    def run_forward(self, forward: Callable[[None], Tensor], batch: ForwardBatch) -> Tensor:
        token_ids = self.resolve_token_ids(batch.token_ids).numpy()
        tiles = batch.split_into_tiles(TILE_TOKENS)
        prefix_groups = find_shared_prefix_groups(batch, tiles, self.sliding_window)
        sequence_count = len(batch.sequence_table)
        if self.has_recurrent_layers:
            recurrence_table, snapshot_indices = batch.build_recurrence_tables()
            self.recurrence_table[:sequence_count] = recurrence_table
            self.snapshot_indices[: len(token_ids)] = snapshot_indices
        step = StepContext(
            row_count=len(token_ids),
            token_ids=token_ids,
            tiles=tiles,
            prefix_groups=prefix_groups,
            block_tables=batch.block_tables,
            logit_indices=batch.logit_indices,
            sequence_count=sequence_count,
        )
        end_times = self.thread_pool.execute_ops(self.op_list, step)
        mixer_nanoseconds = end_times[self.mixer_op_indices] - end_times[self.mixer_op_indices - 1]
        self.attention_seconds = max(0, int(mixer_nanoseconds.sum())) / 1e9
        return self.logits_buffer[: len(batch.logit_indices)]

    def sample(self, logits: Tensor, sampling_metadata: np.ndarray) -> Tensor:
        return self._sample_tokens(logits, sampling_metadata, mask_addresses=None)

    def sample_masked(
        self, logits: Tensor, sampling_metadata: np.ndarray, masks: TokenBitmasks
    ) -> Tensor:
        """Apply `masks` inside the sampling kernel, which saves a pass that rewrites `logits`."""
        mask_addresses = torch.from_numpy(masks.get_row_addresses(len(logits)))
        return self._sample_tokens(logits, sampling_metadata, mask_addresses)

    def embed(self, embedding: LinearWeights, inputs: None) -> Tensor:
        residual = self._acquire_buffer("residual", self.model_config.hidden_size, torch.float32)
        operands = ops.CopyOperands(
            source=embedding.weight, out=residual, stride=residual.stride(0)
        )
        self._record_op(ops.OP_ROWWISE, rowwise.embed_kernel, operands, embedding.format)
        return residual

    def add_rms_norm(
        self, residual: Tensor, hidden_states: Tensor | None, weight: Tensor
    ) -> Tensor:
        hidden_size = self.model_config.hidden_size
        out = self._acquire_buffer("norm_output", hidden_size, self.activation_dtype)
        operands = ops.AddRmsNormOperands(
            residual=residual,
            hidden_states=hidden_states,
            weight=weight,
            out=out,
            stride=out.stride(0),
            hidden_size=hidden_size,
            eps=self.model_config.rms_norm_eps,
        )
        self._record_op(ops.OP_ROWWISE, rowwise.add_rms_norm_kernel, operands)
        return out

    def linear(self, x: Tensor, matrix: LinearWeights) -> Tensor:
        matmul_inputs = self._prepare_matmul_inputs(x, matrix)
        out = self._acquire_buffer("linear_output", matrix.out_features, torch.float32)
        operands = _make_matmul_operands(matmul_inputs, matrix, out)
        self._record_op(ops.OP_LINEAR, matmul.linear_kernel, operands, matrix.format)
        return out

    def swiglu(self, x: Tensor, gate_up: LinearWeights) -> Tensor:
        intermediate_size = gate_up.out_features // 2
        out = self._acquire_buffer("swiglu_output", intermediate_size, self.activation_dtype)
        matmul_inputs = self._prepare_matmul_inputs(x, gate_up)
        operands = _make_matmul_operands(matmul_inputs, gate_up, out)._replace(gated=True)
        self._record_op(ops.OP_LINEAR, matmul.linear_kernel, operands, gate_up.format)
        return out

    def attention(
        self,
        qkv: Tensor,
        qk_norms: QkNormWeights | None,
        key_bias: Tensor | None,
        cos_sin_cache: Tensor,
        kv_cache: Tensor,
        inputs: None,
        sliding_window: int | None = None,
        gated: bool = False,
    ) -> Tensor:
        heads = self.heads
        query_size = heads.num_query_heads * heads.head_dim
        padded_query_size = heads.num_query_heads * self.padded_head_dim
        out = self._acquire_buffer("attention_output", query_size, self.activation_dtype)
        queries = self._acquire_buffer("queries", padded_query_size, self.activation_dtype)
        bias_queries = None
        rope_panels = None
        if key_bias is not None:
            bias_queries = self._acquire_buffer("bias_queries", padded_query_size, torch.float32)
            rope_panels = self._get_rope_panels(cos_sin_cache)
        operands = ops.AttentionOperands(
            qkv=qkv,
            qkv_stride=qkv.stride(0),
            query_norm=qk_norms.query if qk_norms else None,
            key_norm=qk_norms.key if qk_norms else None,
            eps=self.model_config.rms_norm_eps,
            cos_sin_cache=cos_sin_cache,
            queries=queries,
            key_bias=key_bias,
            bias_queries=bias_queries,
            rope_panels=rope_panels,
            kv_cache=kv_cache,
            block_bytes=kv_cache.stride(0) * kv_cache.dtype.itemsize,
            page_bytes=kv_cache.stride(1) * kv_cache.dtype.itemsize,
            out=out,
            out_stride=out.stride(0),
            num_kv_heads=heads.num_kv_heads,
            queries_per_kv_head=heads.queries_per_kv_head,
            head_dim=heads.head_dim,
            padded_head_dim=self.padded_head_dim,
            gated=gated,
        )
        kv_format = self.formats.kv
        self._record_op(ops.OP_ROPE_AND_CACHE, kv_write.rope_and_cache_kernel, operands, kv_format)
        # Only the second op gets the window: RoPE needs positions that are not relative to it.
        operands = operands._replace(sliding_window=sliding_window or ops.NO_WINDOW)
        self._record_op(ops.OP_ATTENTION, attention.paged_attention_kernel, operands, kv_format)
        return out

    def delta_net(
        self,
        x: Tensor,
        config: DeltaNetConfig,
        weights: DeltaNetWeights,
        states: DeltaNetStates,
        inputs: None,
    ) -> Tensor:
        value_size = config.num_value_heads * config.value_head_dim
        out = self._acquire_buffer("delta_net_output", value_size, self.activation_dtype)
        operands = ops.DeltaNetOperands(
            x=x,
            stride=x.stride(0),
            recurrence_table=self.recurrence_table.ctypes.data,
            snapshot_indices=self.snapshot_indices.ctypes.data,
            conv_weight=weights.conv_weight,
            decay_rates=weights.decay_rates,
            decay_biases=weights.decay_biases,
            norm_weight=weights.norm_weight,
            eps=self.model_config.rms_norm_eps,
            recurrent_states=states.recurrent_states,
            conv_states=states.conv_states,
            recurrent_state_stride=states.recurrent_states.stride(0),
            conv_state_stride=states.conv_states.stride(0),
            out=out,
            out_stride=out.stride(0),
            num_key_heads=config.num_key_heads,
            values_per_key_head=config.values_per_key_head,
            key_head_dim=config.key_head_dim,
            value_head_dim=config.value_head_dim,
            conv_kernel_size=config.conv_kernel_size,
        )
        self._record_op(ops.OP_DELTA_NET, delta_net.delta_net_kernel, operands)
        return out

    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        config: MoeConfig,
        gate_up: LinearWeights,
        down: LinearWeights,
        shared_output: Tensor | None,
        inputs: None,
    ) -> Tensor:
        top_k = config.num_experts_per_token
        max_pairs = self.step_limits.max_tokens * top_k
        intermediate = self._acquire_buffer(
            "moe_intermediate", config.intermediate_size, self.activation_dtype, row_count=max_pairs
        )
        expert_outputs = self._acquire_buffer(
            "expert_outputs", config.hidden_size, torch.float32, row_count=max_pairs
        )
        out = self._acquire_buffer("moe_output", config.hidden_size, torch.float32)
        routing = ops.RoutingOperands(
            router_logits=router_logits,
            router_logits_stride=router_logits.stride(0),
            expert_count=config.num_experts,
            top_k=top_k,
            renormalize=config.norm_topk_prob,
            topk_ids=self._acquire_buffer("topk_ids", top_k, torch.int32),
            topk_weights=self._acquire_buffer("topk_weights", top_k, torch.float32),
            sorted_indices=self._acquire_buffer("sorted_indices", top_k, torch.int32),
            expert_segments=self._acquire_buffer(
                "expert_segments", 2 + 2 * config.num_experts, torch.int32, row_count=1
            ),
            active_expert_count=self.active_expert_count,
            expert_outputs=expert_outputs,
            shared_output=shared_output,
            out=out,
            stride=out.stride(0),
        )
        self._record_op(ops.OP_ROWWISE, moe.route_tokens_kernel, routing)
        self._record_op(ops.OP_SINGLE_TASK, moe.sort_by_expert_kernel, routing)
        gate_up_inputs = self._prepare_expert_inputs(x, gate_up, routing, is_input_sorted=False)
        self._record_expert_matmul(gate_up_inputs, gate_up, intermediate, routing, gated=True)
        if down.format.is_quantized:
            down_inputs = self._prepare_expert_inputs(
                intermediate, down, routing, is_input_sorted=True
            )
        else:
            down_inputs = intermediate
        self._record_expert_matmul(down_inputs, down, expert_outputs, routing, gated=False)
        self._record_op(ops.OP_ROWWISE, moe.combine_experts_kernel, routing)
        return out

    def compute_logits(self, x: Tensor, lm_head: LinearWeights, inputs: None) -> Tensor:
        max_rows = self.step_limits.max_logit_rows
        matmul_inputs = self._prepare_matmul_inputs(x, lm_head)
        words_per_row = matmul_inputs.stride(0) * matmul_inputs.dtype.itemsize // 4
        gathered_rows = self._acquire_buffer(
            "gathered_rows", words_per_row, torch.int32, row_count=max_rows, stride_multiple=1
        )
        gather_operands = ops.CopyOperands(
            source=matmul_inputs, out=gathered_rows, stride=words_per_row
        )
        self._record_op(ops.OP_GATHER_ROWS, rowwise.gather_rows_kernel, gather_operands)
        # Vocabulary sizes are multiples of 1,024. Without extra columns, all rows of one column
        # would map to the same cache set.
        out = self._acquire_buffer(
            "logits",
            lm_head.out_features,
            torch.float32,
            row_count=max_rows,
            extra_column_count=PANEL_WIDTH,
        )
        matmul_operands = _make_matmul_operands(gathered_rows, lm_head, out)
        self._record_op(ops.OP_LM_HEAD, matmul.linear_kernel, matmul_operands, lm_head.format)
        return out

    def create_probes(self) -> CeilingProbes:
        memory = allocate_mmap(SLAB_BYTES).fill_(0x3C)  # a normal number in every float format
        task_count = PROBE_TASKS_PER_THREAD * self.device.thread_count
        # int4 weights are widened to int8 and then use the same instructions, or fewer on AVX2.
        weight_format = INT8 if self.formats.weights.is_quantized else self.formats.weights
        kv_format = INT8 if self.formats.kv.is_quantized else self.formats.kv
        fastest_format = self.formats.weights if ACCUMULATE_INT4_IN_INT16 else weight_format

        def make_probe_operands(format: NumberFormat) -> ops.MatmulOperands:
            """Return a matmul of one input row, whose weight panels fill `memory`."""
            in_features = PROBE_COLUMN_BITS // format.bits
            group_count, words_per_group = packing.get_panel_shape(format, in_features)
            words_per_panel = group_count * words_per_group
            panels = memory.view(torch.int32).unfold(0, words_per_panel, words_per_panel)
            matrix = LinearWeights(
                weight=panels.unflatten(1, (group_count, words_per_group)),
                bias=memory,
                out_features=0,
                format=format,
            )
            return _make_matmul_operands(memory, matrix, torch.empty(1, len(panels) * PANEL_WIDTH))

        def read_memory() -> int:
            operands = make_probe_operands(weight_format)
            kernel_address = self._compile_kernel(matmul.linear_kernel, weight_format)
            self._execute_op(ops.OP_LINEAR, kernel_address, operands, row_count=1)
            return operands.panel_count * operands.panel_bytes

        def run_matmul(format: NumberFormat) -> int:
            operands = make_probe_operands(format)._replace(panel_count=task_count)
            kernel_address = self._compile_kernel(matmul.peak_flops_kernel, format)
            self._execute_op(ops.OP_PEAK_FLOPS, kernel_address, operands, PROBE_ROW_COUNT)
            in_features = PROBE_COLUMN_BITS // format.bits
            return 2 * PROBE_ROW_COUNT * task_count * PANEL_WIDTH * in_features

        run_attention_matmul = None
        if kv_format != fastest_format:
            run_attention_matmul = partial(run_matmul, kv_format)
        return CeilingProbes(
            read_memory=read_memory,
            run_matmul=partial(run_matmul, fastest_format),
            run_attention_matmul=run_attention_matmul,
        )

    def _count_workspace_floats(self) -> int:
        """Return one thread's workspace size: its prefetch list, and the largest op's scratch."""
        model_config = self.model_config
        max_context_tokens = round_up(self.step_limits.max_context_tokens, BLOCK_SIZE)
        attention_floats = attention.ROW_SUM_FLOATS + TILE_HEIGHT * (
            self.padded_head_dim + 3 * max_context_tokens
        )
        sampling_floats = 2 * round_up(model_config.vocab_size, sampler.VOCAB_GROUP_SIZE)
        # Input quantization needs one input row, and MoE routing needs one value per expert.
        row_floats = round_up(
            max(max(linear.in_features, linear.num_experts) for linear in model_config.linears)
        )
        delta_net_floats = map(delta_net.count_scratch_floats, model_config.delta_net_layers)
        scratch_floats = max(attention_floats, sampling_floats, row_floats, *delta_net_floats)
        return round_up(PREFETCH_LIST_WORDS + scratch_floats, 1024)

    def _prepare_matmul_inputs(self, x: Tensor, matrix: LinearWeights) -> Tensor:
        """Return `x` in the input format of `matrix`, recording a quantization op if needed."""
        if not matrix.format.is_quantized:
            return x
        out = self._acquire_input_buffer(x, matrix)
        operands = ops.QuantizeOperands(
            x=x,
            stride=x.stride(0),
            input_scales=matrix.input_scales,
            group_count=matrix.weight.shape[1],
            out=out,
        )
        self._record_op(ops.OP_ROWWISE, rowwise.quantize_rows_kernel, operands, matrix.format)
        return out

    def _prepare_expert_inputs(
        self, x: Tensor, experts: LinearWeights, routing: ops.RoutingOperands, is_input_sorted: bool
    ) -> Tensor:
        """Record an op that sorts `x` by expert, in the input format of `experts`."""
        max_pairs = self.step_limits.max_tokens * routing.top_k
        out = self._acquire_input_buffer(x, experts, row_count=max_pairs)
        operands = ops.PermuteOperands(
            x=x,
            stride=x.stride(0),
            is_input_sorted=is_input_sorted,
            top_k=routing.top_k,
            topk_ids=routing.topk_ids,
            sorted_indices=routing.sorted_indices,
            input_scales=experts.input_scales,
            group_count=experts.weight.shape[2],
            out=out,
        )
        self._record_op(ops.OP_ROWWISE, moe.permute_inputs_kernel, operands, experts.format)
        return out

    def _record_expert_matmul(
        self,
        x: Tensor,
        experts: LinearWeights,
        out: Tensor,
        routing: ops.RoutingOperands,
        gated: bool,
    ) -> None:
        operands = _make_matmul_operands(x, experts, out)._replace(
            gated=gated,
            expert_count=routing.expert_count,
            top_k=routing.top_k,
            expert_segments=routing.expert_segments,
        )
        self._record_op(ops.OP_EXPERT_MATMUL, moe.expert_matmul_kernel, operands, experts.format)

    def _acquire_input_buffer(
        self, x: Tensor, matrix: LinearWeights, row_count: int | None = None
    ) -> Tensor:
        """Return a buffer for rows of `x` in the input format of `matrix`."""
        if not matrix.format.is_quantized:
            return self._acquire_buffer("permuted_inputs", x.shape[1], x.dtype, row_count)
        group_count = matrix.weight.shape[-2]
        row_bytes = group_count * (matrix.format.group_size + TRAILER_BYTES)
        return self._acquire_buffer(
            "quantized_inputs", row_bytes, torch.int8, row_count, stride_multiple=1
        )

    def _get_rope_panels(self, cos_sin_cache: Tensor) -> Tensor:
        """Return `cos_sin_cache` packed as a weight matrix with one output per position."""
        address = cos_sin_cache.data_ptr()
        if address not in self.rope_panels:
            with self.recorder.allow_torch_ops():
                padded = F.pad(cos_sin_cache, (0, 0, 0, -len(cos_sin_cache) % BLOCK_SIZE))
                matrix = self.load_matrix(padded, bias=None, format=FLOAT32)
            self.rope_panels[address] = matrix.weight
        return self.rope_panels[address]

    def _compile_kernel(self, kernel: Dispatcher, storage_format: NumberFormat | None) -> int:
        """Return the address of `kernel`. The default `storage_format` is the model's dtype."""
        return compile_task(
            kernel, self.activation_format, storage_format or self.formats.activations
        )

    def _record_op(
        self,
        op_kind: int,
        kernel: Dispatcher,
        operands: tuple,
        storage_format: NumberFormat | None = None,
    ) -> None:
        self.recorder.record_op(op_kind, self._compile_kernel(kernel, storage_format), operands)

    def _sample_tokens(
        self, logits: Tensor, sampling_metadata: np.ndarray, mask_addresses: Tensor | None
    ) -> Tensor:
        row_count, vocab_size = logits.shape
        token_ids = torch.empty(row_count, dtype=torch.int32)
        operands = ops.SamplingOperands(
            logits=logits,
            stride=logits.stride(0),
            vocab_size=vocab_size,
            sampling_metadata=sampling_metadata.ctypes.data,
            mask_addresses=mask_addresses,
            out=token_ids,
        )
        kernel_address = compile_task(sampler.sample_kernel, FLOAT32, FLOAT32)
        single_threaded = row_count <= MAX_SINGLE_THREADED_SAMPLE_ROWS
        self._execute_op(ops.OP_SAMPLE, kernel_address, operands, row_count, single_threaded)
        return token_ids

    def _execute_op(
        self,
        op_kind: int,
        kernel_address: int,
        operands: tuple,
        row_count: int,
        single_threaded: bool = False,
    ) -> None:
        """Run one op immediately, outside the recorded op list."""
        empty = np.empty(0, np.int32)
        step = StepContext(
            row_count=row_count,
            token_ids=empty,
            tiles=empty.reshape(0, 4),
            prefix_groups=empty.reshape(0, 3),
            block_tables=empty,
            logit_indices=empty,
        )
        op_list = np.array([ops.encode_op(op_kind, kernel_address, operands)], np.int64)
        self.thread_pool.execute_ops(op_list, step, single_threaded)

    def _acquire_buffer(
        self,
        pool_name: str,
        column_count: int,
        dtype: torch.dtype,
        row_count: int | None = None,
        extra_column_count: int = 0,
        stride_multiple: int = INT8.group_size,
    ) -> Tensor:
        """Return a buffer for an op's output, by default with a row for each token of a step.

        The row stride is `column_count + extra_column_count`, rounded up to `stride_multiple`.
        Buffers are never shared between different values of `pool_name`: some ops write to the
        padding columns, and others require them to be zero.
        """
        padded_row_count = (row_count or self.step_limits.max_tokens) + TILE_HEIGHT
        stride = round_up(column_count + extra_column_count, stride_multiple)
        shape = (padded_row_count, stride)
        return self.recorder.acquire_buffer(
            pool_key=(pool_name, column_count, dtype, shape),
            column_count=column_count,
            allocate=partial(self._allocate_tensor, dtype, *shape),
        )
