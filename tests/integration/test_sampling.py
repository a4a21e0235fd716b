"""Every backend's sampler, against the logits processors of transformers."""

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

from batchscope.backends import make_backend
from batchscope.backends.masks import TokenBitmasks
from batchscope.backends.reference import compute_sampling_weights, unpack_sampling_metadata
from batchscope.model_config.parsing import BUILT_IN_CONFIGS, parse_model_config
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.sequence import FAILED_TOKEN_ID, SamplingParams
from batchscope.worker.sampling.logprobs import compute_grouped_topk
from batchscope.worker.sampling.metadata import build_sampling_metadata
from support.engines import make_device

BACKEND_NAMES = ["reference", "cpu", "cuda"]
SAMPLING_OPTIONS = [
    {},
    {"temperature": 0.6},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"temperature": 1.4, "top_k": 300, "top_p": 0.9, "min_p": 0.01},
]
OPTIONS_WITH_GREEDY = [*SAMPLING_OPTIONS, {"temperature": 0}]


def sample_tokens(backend_name, logits, sampling_params, positions=None, masks=None):
    """Returns a token id for each of `sampling_params`. One row of `logits` is used for all."""
    config = BUILT_IN_CONFIGS["smollm2-135m"] | {"vocab_size": logits.shape[-1]}
    step_limits = StepLimits(max_tokens=1, max_sequences=1, max_logit_rows=1, max_context_tokens=32)
    device = make_device(backend_name)
    backend = make_backend(backend_name, device, parse_model_config(config), step_limits)
    row_count = len(sampling_params)
    sampling_metadata = build_sampling_metadata(sampling_params, positions or [0] * row_count)
    logits = logits.to(device.device_type).expand(row_count, -1)
    if masks:
        return backend.sample_masked(logits, sampling_metadata, masks).cpu()
    return backend.sample(logits, sampling_metadata).cpu()


def make_seeded_params(options_by_row):
    return [SamplingParams(seed=row, **options) for row, options in enumerate(options_by_row)]


def make_random_logits(*size, scale=3):
    return scale * torch.randn(size, generator=torch.Generator().manual_seed(1))


def compute_exact_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits[None].double() / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores.softmax(1)[0].numpy()


def assert_samples_fit(token_ids, probabilities, bin_count=30):
    """A chi-squared test. Tokens are sorted by probability, into bins of about equal mass."""
    assert probabilities[token_ids].min() > 0
    order = np.argsort(-probabilities)
    preceding_mass = np.cumsum(probabilities[order]) - probabilities[order]
    bin_by_token = np.empty(len(probabilities), int)
    bin_by_token[order] = np.minimum(preceding_mass * bin_count, bin_count - 2)
    bin_masses = np.bincount(bin_by_token, weights=probabilities, minlength=bin_count)
    expected_counts = bin_masses * len(token_ids)
    observed_counts = np.bincount(bin_by_token[token_ids], minlength=bin_count)
    is_used = expected_counts > 0
    assert scipy.stats.chisquare(observed_counts[is_used], expected_counts[is_used]).pvalue > 1e-3


@pytest.mark.parametrize("options", SAMPLING_OPTIONS, ids=str)
def test_reference_probabilities_match_transformers(options):
    logits = make_random_logits(5003)
    packed_metadata = build_sampling_metadata([SamplingParams(**options)], positions=[0])
    sampling_metadata = unpack_sampling_metadata(torch.from_numpy(packed_metadata))
    weights = compute_sampling_weights(logits[None], sampling_metadata)[0]
    expected = compute_exact_probabilities(logits, **options)
    np.testing.assert_allclose(weights / weights.sum(), expected, rtol=1e-4)


@pytest.mark.parametrize("options", SAMPLING_OPTIONS, ids=str)
@pytest.mark.parametrize("varied_input", ["seed", "position"])
def test_samples_fit_the_exact_distribution(options, varied_input):
    logits = make_random_logits(5003)
    sample_count = 20_000
    if varied_input == "seed":
        token_ids = sample_tokens("cpu", logits, make_seeded_params([options] * sample_count))
    else:
        sampling_params = [SamplingParams(seed=7, **options)] * sample_count
        token_ids = sample_tokens("cpu", logits, sampling_params, positions=range(sample_count))
    assert_samples_fit(token_ids.numpy(), compute_exact_probabilities(logits, **options))


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}], ids=str)
def test_samples_fit_with_a_large_padded_vocabulary(options):
    first_padding_token_id = 248_077
    logits = make_random_logits(248_320, scale=2)
    logits[first_padding_token_id:] = -torch.inf  # as Sampler sets them; see test_engine.py
    token_ids = sample_tokens("cpu", logits, make_seeded_params([options] * 2000))
    assert token_ids.max() < first_padding_token_id
    assert_samples_fit(token_ids.numpy(), compute_exact_probabilities(logits, **options))


# Triton's interpreter is slow, so the cuda backend gets fewer rows.
@pytest.mark.parametrize(("backend_name", "rows_per_option"), [("cpu", 3), ("cuda", 1)])
@pytest.mark.parametrize(("vocab_size", "scale"), [(37, 1), (9001, 0.01), (9001, 3), (20_000, 30)])
def test_mixed_batch_matches_the_reference(backend_name, rows_per_option, vocab_size, scale):
    sampling_params = make_seeded_params(rows_per_option * OPTIONS_WITH_GREEDY)
    logits = make_random_logits(len(sampling_params), vocab_size, scale=scale)
    expected = sample_tokens("reference", logits, sampling_params)
    assert sample_tokens(backend_name, logits, sampling_params).equal(expected)


@pytest.mark.parametrize("backend_name", ["cpu", "cuda"])
def test_adjacent_likely_tokens_and_excluded_ranges_match_the_reference(backend_name):
    """In a real vocabulary, punctuation tokens are likely and have adjacent ids."""
    logits = make_random_logits(3000, scale=1)
    logits[10:22] += torch.linspace(9, 7, 12)
    logits[[700, 2999]] = 7.5
    logits[256:640] = -torch.inf
    options = [{"top_p": 0.5}, {"top_p": 0.97}, {"top_k": 13}, {"top_k": 2900}, {"min_p": 0.3}, {}]
    sampling_params = make_seeded_params(5 * options)
    token_ids = sample_tokens(backend_name, logits, sampling_params)
    assert token_ids.equal(sample_tokens("reference", logits, sampling_params))
    assert len(token_ids.unique()) > 8


@pytest.mark.parametrize("backend_name", BACKEND_NAMES)
def test_extreme_options_keep_the_most_likely_token(backend_name):
    extremes = [{"top_p": 0}, {"top_p": 1e-30}, {"min_p": 1}, {"top_k": 1}, {"temperature": 1e-30}]
    logits = make_random_logits(1000)
    sampling_params = [SamplingParams(seed=9, **options) for options in extremes]
    token_ids = sample_tokens(backend_name, logits, sampling_params)
    assert token_ids.tolist() == [logits.argmax()] * len(extremes)


@pytest.mark.parametrize("backend_name", BACKEND_NAMES)
def test_all_tokens_tied_at_a_threshold_are_kept(backend_name):
    tied_token_ids = [5, 100, 299]
    logits = torch.zeros(300)
    logits[tied_token_ids] = 9
    sampling_params = make_seeded_params([{"top_k": 2, "top_p": 0.1}] * 12)
    token_ids = sample_tokens(backend_name, logits, sampling_params)
    assert token_ids.unique().tolist() == tied_token_ids


@pytest.mark.parametrize("backend_name", BACKEND_NAMES)
@pytest.mark.parametrize("temperature", [0, 1])
def test_non_finite_row_fails_alone(backend_name, temperature):
    logits = make_random_logits(5, 1003)
    logits[0, 1002] = torch.nan
    logits[1, 3] = torch.inf
    logits[2] = -torch.inf
    logits[3, 7] = -torch.inf  # only excludes one token
    sampling_params = [SamplingParams(temperature=temperature, top_p=0.9)] * 5
    token_ids = sample_tokens(backend_name, logits, sampling_params)
    assert (token_ids == FAILED_TOKEN_ID).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("column_count", [10, 1003, 6400])
def test_grouped_topk_matches_torch(column_count):
    logits = make_random_logits(3, column_count)
    values, indices = compute_grouped_topk(logits, 20)
    expected = logits.topk(min(20, column_count))
    assert values.equal(expected.values)
    assert indices.equal(expected.indices)


@pytest.mark.parametrize("backend_name", BACKEND_NAMES)
@pytest.mark.parametrize("vocab_size", [1003, 1024])
def test_mask_is_equivalent_to_logits_of_minus_infinity(backend_name, vocab_size):
    allowed_fractions = [0.003, 0.5, 1, 0.99]
    sampling_params = [
        SamplingParams(seed=seed, **options)
        for options in OPTIONS_WITH_GREEDY
        for seed in range(len(allowed_fractions))
    ]
    row_count = len(sampling_params)
    logits = make_random_logits(row_count, vocab_size)
    uniform_samples = np.random.default_rng(0).random((row_count, 1056))  # wider than the logits
    is_allowed = uniform_samples < np.resize(allowed_fractions, row_count)[:, None]
    # The sparsest masks allow the last token or the first, in turn.
    is_allowed[::8, vocab_size - 1] = True
    is_allowed[4::8, 0] = True
    logits[::8, -1] += 9  # the last token is the most likely
    bitmasks = np.packbits(is_allowed, axis=1, bitorder="little")
    masks = TokenBitmasks.from_rows(
        {row: bytearray(bitmasks[row]) for row in range(row_count) if not is_allowed[row].all()}
    )

    masked_logits = logits.where(torch.from_numpy(is_allowed[:, :vocab_size]), -torch.inf)
    expected = sample_tokens("reference", masked_logits, sampling_params)
    assert FAILED_TOKEN_ID not in expected
    assert not sample_tokens("reference", logits, sampling_params).equal(expected)
    assert sample_tokens(backend_name, logits, sampling_params, masks=masks).equal(expected)
