"""Fits the constants of the step-time model to measured times."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from batchscope.cost_model.step_time import StepTimeConstants

MAX_ITERATIONS = 40
FINITE_DIFFERENCE_STEP = 1e-3
MAX_LOG_STEP = 0.3  # the largest change of any constant's logarithm in one iteration
MIN_OVERLAP = 1
MAX_OVERLAP = 16


def fit_constants(
    compute_residuals: Callable[[StepTimeConstants], Sequence[float]],
    prior: StepTimeConstants,
    prior_stddev: Mapping[str, float],
    noise_scale: float,
    sample_weights: Sequence[float] | None = None,
) -> StepTimeConstants:
    """Run Gauss-Newton on the logarithms of the constants, which keeps every constant positive.

    `compute_residuals` returns log(predicted / measured) for each sample. Residuals far above
    `noise_scale` get little weight (a Cauchy loss), so that a few outliers cannot distort the fit.
    Only the constants named in `prior_stddev` are fitted. Each stays within about that distance of
    `prior`, in log space, unless the measurements are evidence against it."""
    log_prior = np.log([getattr(prior, name) for name in prior_stddev])
    prior_precision = np.diag([(noise_scale / stddev) ** 2 for stddev in prior_stddev.values()])
    base_weights = np.array(sample_weights or 1)

    def build_constants(log_values: np.ndarray) -> StepTimeConstants:
        values_by_name = dict(zip(prior_stddev, np.exp(log_values).tolist()))
        constants = replace(prior, **values_by_name)
        return replace(constants, overlap=min(max(constants.overlap, MIN_OVERLAP), MAX_OVERLAP))

    log_values = log_prior
    for _ in range(MAX_ITERATIONS):
        residuals = np.array(compute_residuals(build_constants(log_values)))
        perturbed_residuals = [
            compute_residuals(build_constants(log_values + FINITE_DIFFERENCE_STEP * unit_vector))
            for unit_vector in np.eye(len(log_values))
        ]
        # Shape: [constant, sample].
        jacobian = (np.array(perturbed_residuals) - residuals) / FINITE_DIFFERENCE_STEP
        weighted_jacobian = jacobian * base_weights / (1 + (residuals / noise_scale) ** 2)
        hessian = weighted_jacobian @ jacobian.T + prior_precision
        gradient = weighted_jacobian @ residuals + prior_precision @ (log_values - log_prior)
        step = np.linalg.solve(hessian, gradient)
        step_size = np.abs(step).max()
        log_values = log_values - step / max(1, step_size / MAX_LOG_STEP)
        if step_size < 2 * FINITE_DIFFERENCE_STEP:
            break
    return build_constants(log_values)
