"""The ceilings and the expected performance of one replica of a deployment, at each load."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from batchscope.planner.ceilings import CeilingPlanner, CeilingRow
from batchscope.planner.deployment_options import DeploymentOption

if TYPE_CHECKING:  # ceilings need no simulation, and start faster without importing it
    from batchscope.planner.forecast import PerformanceEstimate


@dataclass(frozen=True)
class LoadEstimate:
    """The results for one user count, request rate or trace."""

    ceiling: CeilingRow
    # None without a workload, or if not even one request fits in the KV cache.
    expected: "PerformanceEstimate | None" = None
    request_rate: float | None = None  # None in a closed loop


@dataclass(frozen=True)
class ReplicaEstimates:
    """The results for one deployment at one tensor-parallel size."""

    deployment: DeploymentOption
    tp_size: int
    planner: CeilingPlanner
    load_estimates: Sequence[LoadEstimate]
    max_sequence_tokens: int  # without a workload, the context length
    has_workload: bool = False  # False if there are only ceilings

    @property
    def required_kv_tokens(self) -> int:
        """The KV capacity that the longest sequence needs."""
        if self.has_workload:
            return self.max_sequence_tokens
        return self.max_sequence_tokens + 1  # the context and the token being decoded

    @property
    def deployment_labels(self) -> dict[str, object]:
        """The keys that identify this deployment in `plan --json`."""
        formats = self.planner.cost_counter.formats
        return {
            "model": self.deployment.model_name,
            "gpu": self.deployment.gpu_name,
            "weights": formats.weights.name,
            "kv_format": formats.kv.name,
            "tp": self.tp_size,
        }

    @property
    def serve_rejection_reason(self) -> str | None:
        return self.deployment.get_serve_rejection_reason(self.tp_size, self.max_sequence_tokens)

    def serialize_rows(self, include_labels: bool) -> list[dict[str, object]]:
        """Return one element of `rows` in `plan --json` for each load."""
        rows = []
        for estimate in self.load_estimates:
            row = asdict(estimate.ceiling)
            if include_labels:
                row |= self.deployment_labels
            if self.has_workload:
                row |= {"rate": estimate.request_rate, "expected": estimate.expected}
            rows.append(row)
        return rows


def estimate_ceilings(
    deployment: DeploymentOption,
    tp_size: int,
    user_counts: Sequence[int],
    context_tokens: int,
    tpot_ms: float | None,
) -> ReplicaEstimates:
    """Compute the ceilings at each of `user_counts`, without simulating a workload."""
    planner = deployment.create_ceiling_planner(tp_size, context_tokens, tpot_ms)
    return ReplicaEstimates(
        deployment=deployment,
        tp_size=tp_size,
        planner=planner,
        load_estimates=[LoadEstimate(planner.build_row(user_count)) for user_count in user_counts],
        max_sequence_tokens=context_tokens,
    )
