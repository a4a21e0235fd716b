"""A linear model of step time, fitted to the server's own steps as they happen."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.interface import StepTimePrediction
from batchscope.cost_model.roofline import compute_arithmetic_seconds
from batchscope.model_config.workload import StepWorkload


class StepFeatures(NamedTuple):
    """The seconds that each part of a step would take at the device's ceilings."""

    weight_reads: float
    decode_matmuls: float
    prefill_matmuls: float
    past_ridge: float  # the matmul time that the weight reads no longer hide
    kv_reads: float
    prefill_attention: float
    prefill_overhead: float  # a fixed cost of having any prefill in the step


# With these coefficients, the prediction is close to the roofline.
PRIOR_COEFFICIENTS = np.array(StepFeatures(1.0, 0.1, 0.1, 1.0, 1.0, 1.0, 0.0))
PRIOR_WEIGHT = 0.02  # in steps
FORGETTING_FACTOR = 0.995  # by which each new step scales the weight of earlier ones
REFIT_INTERVAL_STEPS = 4
MAX_OBSERVED_SLOWDOWN = 2  # against the prediction, so that one stall does not rewrite the fit


class OnlineStepTimeModel:
    """A StepTimeModel that learns by least squares. `cost_counter` takes too long to run for every
    prediction, so it is asked once for the cost of each unit of work."""

    def __init__(self, cost_counter: StepCostCounter, hardware: HardwareCeilings) -> None:
        self.cost_counter = cost_counter
        self.hardware = hardware

        def count_attention_seconds(**workload_fields: int) -> tuple[float, float]:
            cost = cost_counter.compute_attention_cost(StepWorkload(**workload_fields))
            return compute_arithmetic_seconds(cost, hardware), cost.kv_bytes / hardware.bandwidth

        self.seconds_per_pair, self.seconds_per_kv_token = count_attention_seconds(
            decode_context_tokens=1
        )
        _, seconds_per_out_of_window_token = count_attention_seconds(
            decode_context_tokens=1, out_of_window_tokens=1, out_of_window_pair_count=1
        )
        self.windowed_fraction = 1 - seconds_per_out_of_window_token / self.seconds_per_kv_token
        _, self.seconds_per_state = count_attention_seconds(prefill_sequence_count=1)

        one_token = cost_counter(StepWorkload(prefill_tokens=1, logit_row_count=1))
        token_flops = one_token.linears.flops + one_token.attention.flops
        self.seconds_per_token = token_flops / hardware.flops
        self.seconds_per_logit_row = one_token.lm_head.flops / hardware.flops

        @functools.cache
        def get_weight_read_seconds(token_count: int) -> float:
            """Grows with `token_count` only in a mixture of experts."""
            cost = cost_counter(StepWorkload(prefill_tokens=token_count, logit_row_count=1))
            return cost.total.weight_bytes / hardware.bandwidth

        self.get_weight_read_seconds = get_weight_read_seconds
        self.has_experts = cost_counter.moe_layer_count > 0
        self.min_weight_read_seconds = get_weight_read_seconds(1)

        feature_count = len(PRIOR_COEFFICIENTS)
        self.coefficients: list[float] = PRIOR_COEFFICIENTS.tolist()
        self.gram_matrix = np.zeros((feature_count, feature_count))
        self.moment_vector = np.zeros(feature_count)
        self.pending_samples: list[list[float]] = []

    def predict_seconds(self, workload: StepWorkload) -> float:
        return sum(self.predict_breakdown(workload))

    def predict_breakdown(self, workload: StepWorkload) -> StepTimePrediction:
        features = self._compute_features(workload)
        seconds = StepFeatures(*map(operator.mul, self.coefficients, features))
        matmul_seconds = features.decode_matmuls + features.prefill_matmuls
        decode_fraction = features.decode_matmuls / matmul_seconds
        prefill_seconds = seconds.prefill_overhead + seconds.prefill_matmuls
        prefill_seconds += seconds.prefill_attention
        return StepTimePrediction(
            fixed=seconds.weight_reads,
            rows=seconds.decode_matmuls + decode_fraction * seconds.past_ridge,
            kv=seconds.kv_reads,
            prompt=prefill_seconds + (1 - decode_fraction) * seconds.past_ridge,
        )

    def observe_step(self, workload: StepWorkload, measured_seconds: float) -> None:
        seconds = min(measured_seconds, MAX_OBSERVED_SLOWDOWN * self.predict_seconds(workload))
        # Dividing by the time makes the fit minimize the relative error.
        features = self._compute_features(workload)
        self.pending_samples.append([feature / seconds for feature in features])
        if len(self.pending_samples) == REFIT_INTERVAL_STEPS:
            self._fit_coefficients(np.array(self.pending_samples))
            self.pending_samples.clear()

    def _compute_features(self, workload: StepWorkload) -> StepFeatures:
        weight_reads = self.min_weight_read_seconds
        if self.has_experts:
            weight_reads = self.get_weight_read_seconds(workload.token_count)
        row_count = workload.decode_row_count + workload.draft_token_count
        decode_matmuls = row_count * self.seconds_per_token
        decode_matmuls += workload.logit_row_count * self.seconds_per_logit_row
        prefill_matmuls = workload.prefill_tokens * self.seconds_per_token

        # Layers with a sliding window skip what lies outside it.
        context_tokens = workload.decode_context_tokens + workload.prefill_context_tokens
        read_tokens = context_tokens - self.windowed_fraction * workload.out_of_window_tokens
        kv_reads = read_tokens * self.seconds_per_kv_token
        kv_reads += workload.decode_row_count * self.seconds_per_state
        pair_count = workload.prefill_pair_count + workload.draft_pair_count
        skipped_pair_count = workload.out_of_window_pair_count - workload.out_of_window_tokens
        computed_pairs = pair_count - self.windowed_fraction * min(pair_count, skipped_pair_count)

        return StepFeatures(
            weight_reads=weight_reads,
            decode_matmuls=decode_matmuls,
            prefill_matmuls=prefill_matmuls,
            past_ridge=max(0.0, decode_matmuls + prefill_matmuls - weight_reads),
            kv_reads=kv_reads,
            prefill_attention=computed_pairs * self.seconds_per_pair,
            prefill_overhead=self.min_weight_read_seconds if workload.prefill_tokens else 0.0,
        )

    def _fit_coefficients(self, samples: np.ndarray) -> None:
        """Non-negative least squares, regularized towards PRIOR_COEFFICIENTS."""
        decay = FORGETTING_FACTOR ** len(samples)
        self.gram_matrix = decay * self.gram_matrix + samples.T @ samples
        self.moment_vector = decay * self.moment_vector + samples.sum(0)
        gram_matrix = self.gram_matrix + PRIOR_WEIGHT * np.eye(len(PRIOR_COEFFICIENTS))
        moment_vector = self.moment_vector + PRIOR_WEIGHT * PRIOR_COEFFICIENTS
        solution = np.linalg.solve(gram_matrix, moment_vector)
        while solution.min() < 0:
            # Fix the most negative coefficient at zero, and solve again.
            index = solution.argmin()
            gram_matrix[index, :] = 0
            gram_matrix[:, index] = 0
            gram_matrix[index, index] = 1
            moment_vector[index] = 0
            solution = np.linalg.solve(gram_matrix, moment_vector)
        self.coefficients = solution.tolist()
