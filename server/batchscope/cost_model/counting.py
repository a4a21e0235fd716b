"""Counts the FLOPs and bytes of a step from the model config, not from hardware counters."""

from collections import Counter
from typing import NamedTuple

from batchscope.model_config.config import ModelConfig
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.layers import MoeConfig
from batchscope.model_config.workload import OpCost, StepWorkload


class StepCost(NamedTuple):
    """The cost of one step, by kind of op."""

    linears: OpCost  # the matmuls of all decoder layers
    lm_head: OpCost
    attention: OpCost  # attention and DeltaNet, without their projections

    @property
    def total(self) -> OpCost:
        return OpCost.from_sum(self)


class StepCostCounter:
    """Sums the costs of a model's modules for a `StepWorkload`.

    The counter runs at every step, so it evaluates each distinct module config once and multiplies
    by the number of occurrences."""

    def __init__(self, model_config: ModelConfig, formats: ModelFormats) -> None:
        layers = model_config.layers
        moe_config = model_config.moe_config
        self.model_config = model_config
        self.formats = formats
        self.linear_counts = Counter(linear for layer in layers for linear in layer.linears)
        self.mixer_counts = Counter(layer.mixer for layer in layers)
        self.lm_head = model_config.lm_head
        self.moe_layer_count = sum(isinstance(layer.mlp, MoeConfig) for layer in layers)
        self.expert_linear = moe_config.linears[1] if moe_config else None
        # The subtraction removes the DeltaNet states, whose size is constant.
        self.kv_bytes_per_token = self.count_kv_bytes(1) - self.count_kv_bytes(0)
        self.weight_bytes = self._count_weight_bytes()

    def _count_weight_bytes(self) -> int:
        """The size of all parameters. Those outside the matrices count in the activation format."""
        stored_linear_counts = self.linear_counts + Counter(self.model_config.vocab_tables)
        matrix_bytes = 0
        vector_parameter_count = self.model_config.parameter_count
        for linear, count in stored_linear_counts.items():
            matrix_bytes += count * linear.count_weight_bytes(self.formats)
            vector_parameter_count -= count * linear.weight_count
        return matrix_bytes + self.formats.activations.count_bytes(1, vector_parameter_count)

    def __call__(self, workload: StepWorkload) -> StepCost:
        row_count = workload.token_count
        active_expert_count = self.get_active_experts_per_layer(workload)
        linear_costs = (
            linear.compute_cost(row_count, self.formats, active_expert_count).scale_by(count)
            for linear, count in self.linear_counts.items()
        )
        return StepCost(
            linears=OpCost.from_sum(linear_costs),
            lm_head=self.lm_head.compute_cost(workload.logit_row_count, self.formats),
            attention=self.compute_attention_cost(workload),
        )

    def get_active_experts_per_layer(self, workload: StepWorkload) -> float:
        """The mean number of distinct experts that an MoE layer uses: the recorded number if
        `workload` has one, and otherwise the expected number. 0 for a dense model."""
        if workload.active_expert_count:
            return workload.active_expert_count / self.moe_layer_count
        if self.expert_linear:
            return self.expert_linear.estimate_active_experts(workload.token_count)
        return 0

    def compute_attention_cost(self, workload: StepWorkload) -> OpCost:
        """The cost of all attention and DeltaNet layers, without their projections."""
        return OpCost.from_sum(
            mixer.compute_cost(workload, self.formats).scale_by(count)
            for mixer, count in self.mixer_counts.items()
        )

    def compute_decode_cost(self, batch_size: int, num_computed_tokens: int) -> StepCost:
        """The cost of decoding one token for each of `batch_size` sequences of equal length."""
        sliding_window = self.model_config.sliding_window
        return self(StepWorkload.from_decode_batch(batch_size, num_computed_tokens, sliding_window))

    def count_kv_bytes(self, token_count: int) -> int:
        """The KV cache and DeltaNet states that one sequence of `token_count` tokens needs."""
        return sum(
            count * mixer.count_cache_bytes(token_count, self.formats)
            for mixer, count in self.mixer_counts.items()
        )

    def count_shared_and_private_bytes(
        self, token_count: int, shared_prefix_tokens: int
    ) -> tuple[int, int]:
        """For sequences with a common prefix: the cache bytes stored once, and those per sequence.

        A DeltaNet state is always private. A sliding window holds the prefix only until the
        sequence's own tokens have filled the window."""
        private_bytes = self.count_kv_bytes(token_count - shared_prefix_tokens)
        shared_bytes = self.count_kv_bytes(token_count) - private_bytes
        return shared_bytes, private_bytes
