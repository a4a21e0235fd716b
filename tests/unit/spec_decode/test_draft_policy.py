"""Draft tokens are proposed only where they raise the throughput."""

from batchscope.cost_model.hardware import GPU_CEILINGS
from batchscope.model.loading.source import find_model_config
from batchscope.spec_decode.policy import (
    DecodeTimeModel,
    choose_draft_lengths,
    select_best_estimate,
)
from batchscope.spec_decode.proposer import MAX_DRAFT_TOKENS, DraftEstimate
from support.proposers import make_fixed_predictor


def compute_mean_draft_length(batch_size, acceptance_probability, seconds_per_pass=0.0):
    """For Llama 3.1 8B on an H100, with 100 tokens of context for each sequence."""
    gpu = GPU_CEILINGS["h100-sxm"]
    model_config = find_model_config("llama-3.1-8b")
    step_time_model = make_fixed_predictor(model_config, gpu.flops, gpu.bandwidth)
    decode_time_model = DecodeTimeModel.from_predictor(
        step_time_model, batch_size, total_context_tokens=100 * batch_size
    )
    estimate = DraftEstimate(
        [acceptance_probability] * MAX_DRAFT_TOKENS, seconds_per_pass=seconds_per_pass
    )
    draft_lengths = choose_draft_lengths(
        [estimate] * batch_size, batch_size, decode_time_model, max_draft_tokens=4096
    )
    return sum(draft_lengths) / batch_size


def test_draft_length_falls_to_zero_at_the_ridge():
    draft_lengths = [
        compute_mean_draft_length(batch_size, acceptance_probability=0.7)
        for batch_size in (1, 64, 128, 256, 400)
    ]
    assert draft_lengths == sorted(draft_lengths, reverse=True)
    assert draft_lengths[0] > 5
    assert draft_lengths[-1] == 0


def test_draft_length_grows_with_the_acceptance_probability():
    low, medium, high = (
        compute_mean_draft_length(1, acceptance_probability, seconds_per_pass=6e-4)
        for acceptance_probability in (0.1, 0.6, 0.95)
    )
    assert 0 == low < medium < 5 < high


def test_proposer_is_selected_by_acceptance_probability_and_cost():
    def select_index(lookup_probability):
        lookup_estimate = DraftEstimate([lookup_probability])
        model_estimate = DraftEstimate([0.6], seconds_per_pass=0.1)
        return select_best_estimate([lookup_estimate, model_estimate], 1, step_seconds=1.0)

    assert select_index(lookup_probability=0.3) == 1
    assert select_index(lookup_probability=0.55) == 0
