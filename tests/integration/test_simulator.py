"""The demo's comparisons and setting overrides on simulated GPUs, and the simulated tokenizer."""

import tomllib
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from batchscope.api.http.errors import ApiError
from batchscope.api.tokenization.tokenizer import SimulatedTokenizer, Tokenizer
from batchscope.demo.overrides import OVERRIDABLE_SETTINGS, SettingOverrides
from batchscope.demo.scenarios import SCENARIOS
from batchscope.model.loading.source import find_model
from batchscope.model_config.parsing import BUILT_IN_CONFIGS
from batchscope.settings import Settings, load_settings
from support.servers import SMOLLM2_MODEL_ID
from support.simulated_engine import SimulatedEngineHarness


@pytest.mark.parametrize(
    ("scenario_key", "min_speedup", "max_fraction_at_64_users"),
    [("fewer-bits", 1.8, 0.9), ("draft", 1.4, 0.8), ("experts", 3, 0.5), ("shared-prefix", 1.5, 0)],
)
def test_each_comparison_shows_its_speedup(scenario_key, min_speedup, max_fraction_at_64_users):
    """A scenario's first half of stages is the baseline for its second half. The first pair must
    reach `min_speedup`. A second pair, at 64 users, must keep only a fraction of that speedup."""
    overrides = SettingOverrides(Settings(simulate="l4", model="qwen3-235b-a22b", draft="lookup"))
    override_values = overrides.initial_values
    throughputs = []
    for stage in SCENARIOS[scenario_key].stages:
        override_values = stage.resolve_overrides(overrides, override_values)
        harness = SimulatedEngineHarness(overrides.build_settings(override_values))
        throughputs.append(harness.measure_tokens_per_s(stage.load_command))

    pairs = zip(throughputs, throughputs[len(throughputs) // 2 :])
    first_speedup, *later_speedups = (changed / baseline for baseline, changed in pairs)
    assert first_speedup > min_speedup
    for speedup in later_speedups:
        assert 0.5 < speedup < max_fraction_at_64_users * first_speedup


@given(st.lists(st.tuples(st.sampled_from(OVERRIDABLE_SETTINGS), st.integers(0, 20)), max_size=8))
def test_overrides_give_only_valid_settings_and_can_be_reverted(changes):
    initial_settings = Settings(model="my/model", draft="my/draft", lora="my/lora", usd_per_hour=9)
    overrides = SettingOverrides(initial_settings)
    override_values = overrides.initial_values
    for setting_name, choice_index in changes:
        choices = list(overrides.get_choices(setting_name, override_values))
        choice = choices[choice_index % len(choices)]
        override_values = overrides.apply_changes(override_values, {setting_name: choice})

    settings = overrides.build_settings(override_values)
    fields = {name: getattr(settings, name) for name in Settings.__struct_fields__}
    assert load_settings(**fields) == settings
    if settings.simulate:
        assert settings.model in BUILT_IN_CONFIGS
        assert settings.usd_per_hour is None
        assert settings.draft in (None, "lookup", *BUILT_IN_CONFIGS)
    reverted_values = overrides.apply_changes(override_values, overrides.initial_values)
    assert overrides.build_settings(reverted_values) == initial_settings


@pytest.mark.parametrize(
    "change",
    [
        {"model": "/etc"},
        {"draft": "someone/large-model"},
        {"simulate": "h100-sxm", "model": "someone/large-model"},
        {"simulate": "h100-sxm", "draft": "my/draft"},
        {"weights": "fp8"},
        {"lora": "/etc"},
    ],
)
def test_overrides_reject_values_outside_their_choices(change):
    overrides = SettingOverrides(Settings(model="my/model", draft="my/draft"))
    with pytest.raises(ApiError, match="one of"):
        overrides.apply_changes(overrides.initial_values, change)


def test_simulated_token_counts_are_close_to_those_of_a_real_tokenizer():
    texts = tomllib.loads(files("batchscope.diagnostics").joinpath("texts.toml").read_text())
    real_tokenizer = Tokenizer(find_model(SMOLLM2_MODEL_ID))
    simulated_tokenizer = SimulatedTokenizer(find_model("llama-3.1-8b"))
    for text in texts.values():
        expected_count = len(real_tokenizer.encode(text, 4096))
        assert len(simulated_tokenizer.encode(text, 4096)) == approx(expected_count, rel=0.15)
    with pytest.raises(ApiError, match="the limit is 100"):
        simulated_tokenizer.encode("a " * 10**6, 100)
