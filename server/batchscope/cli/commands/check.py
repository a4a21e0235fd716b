"""`batchscope check`: verifies a backend's correctness and batch invariance, and times it."""

import gc
import importlib.util
from pathlib import Path

from batchscope.backends.device import Device, open_device
from batchscope.cli.output import print_json, print_table, print_text
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import find_datasheet_ceilings
from batchscope.diagnostics import quality, timing
from batchscope.diagnostics.draft_comparison import DraftComparison, compare_draft_to_baseline
from batchscope.diagnostics.format_comparison import (
    BATCH_SIZES,
    CONTEXT_TOKENS,
    FormatComparisonRow,
    compare_formats,
    measure_format,
)
from batchscope.diagnostics.profiling import measure_profile
from batchscope.diagnostics.step_benchmarks import (
    SPEED_HEADERS,
    StepSpeed,
    check_h100_targets,
    get_single_user_context_tokens,
    load_model_for_timing,
    measure_step_speeds,
    select_default_model,
    verify_backend,
)
from batchscope.engine.factory import LoadedModel
from batchscope.model.loading.draft_source import find_draft_model
from batchscope.model.loading.source import ModelSource, find_model
from batchscope.model_config.formats import ModelFormats
from batchscope.planner.profile import MachineProfile, save_profile, validate_profile_path
from batchscope.protocol import EngineInfo, LoadModelRequest
from batchscope.settings import DEFAULT_MODELS, Settings
from batchscope.utils.errors import SetupError
from batchscope.worker.kernel_check import CheckResult
from batchscope.worker.model_runner import DeviceModelRunner

# A fit is reported as poor if the ends of a profile's `fit_error_range` differ by a larger factor.
MAX_FIT_ERROR_RATIO = 1.25


def run_check(
    settings: Settings,
    should_compare_formats: bool,
    as_json: bool,
    profile_path: Path | None = None,
) -> bool:
    """Run and print the checks and benchmarks, and return whether every check passed.

    With `profile_path`, a profile is measured and saved instead of the comparisons with other
    number formats and with transformers.
    """
    if profile_path:
        validate_profile_path(profile_path)
        if settings.draft:
            raise SetupError("A profile cannot predict speculative decoding. Leave out --draft.")
        should_compare_formats = False
    device = open_device(settings.device, settings.dtype, settings.threads, settings.backend)
    revision = settings.revision if settings.model else None
    source = find_model(settings.model or select_default_model(device), revision)
    load_request = LoadModelRequest(source, draft_source=find_draft_model(settings.draft, source))
    model_config = source.model_config
    tokenized_texts = []
    if should_compare_formats or settings.draft:
        tokenized_texts = quality.tokenize_texts(source, model_config.max_position_embeddings)
    formats = model_config.resolve_formats(
        device.device_type, device.dtype_name, settings.weights, settings.kv_format
    )
    check_results, kernel_variant = verify_backend(settings, device, model_config)

    profile_batch_size = Settings().max_batch_size if profile_path else None
    model = load_model_for_timing(settings, device, load_request, profile_batch_size)
    engine_info = model.engine_info
    draft_comparisons = []
    if settings.draft:
        draft_comparisons = _compare_draft_on_texts(model, tokenized_texts)
    draft_token_count = sum(comparison.guesses for comparison in draft_comparisons)
    if draft_token_count and engine_info.backend != "reference":
        check_results.append(
            CheckResult(
                name="The draft changes no output",
                found=f"over {draft_token_count} draft tokens",
                passed=all(comparison.same_output for comparison in draft_comparisons),
            )
        )
    step_speeds, hardware = measure_step_speeds(model)
    engine_info.hardware = hardware
    profile = measure_profile(model, source) if profile_path else None
    known_measurements = {}
    if should_compare_formats:
        known_measurements[formats] = measure_format(model, tokenized_texts)
    # Free this model's memory for the ones that the comparisons load.
    del model
    gc.collect()

    transformers_step_ms = None
    if not profile_path:
        transformers_step_ms = _measure_transformers_step_ms(source, device, engine_info)
    datasheet_ceilings = find_datasheet_ceilings(hardware.name, engine_info.dtype)
    target_results = []
    if source.name == "llama-3.1-8b" and device.device_type == "cuda":
        target_results = check_h100_targets(step_speeds, transformers_step_ms, formats.weights.name)
    format_rows = []
    if should_compare_formats:
        format_rows = list(
            compare_formats(settings, device, source, tokenized_texts, known_measurements)
        )

    if as_json:
        print_json(
            {
                "model": source.display_name,
                "engine": engine_info,
                "variant": kernel_variant,
                "datasheet": datasheet_ceilings,
                "checks": check_results,
                "rows": step_speeds,
                "transformers_step_ms": transformers_step_ms,
                "targets": target_results,
                "drafts": draft_comparisons,
                "formats": format_rows,
                "profile": profile,
            }
        )
    else:
        print_text(f"{source.display_name}, {engine_info.formats}, {hardware.name}")
        variant_suffix = f", using {kernel_variant}" if kernel_variant else ""
        print_text(f"The {engine_info.backend} backend{variant_suffix}")
        print_text(f"Measured: {hardware}")
        if datasheet_ceilings:
            print_text(f"Datasheet: {datasheet_ceilings}")
        _print_check_results(["Check", "Found", "Passed"], check_results)
        _print_step_speeds(step_speeds, transformers_step_ms)
        if target_results:
            _print_check_results(["Target on an H100 SXM", "Found", "Met"], target_results)
        if draft_comparisons:
            _print_draft_comparisons(draft_comparisons, has_random_weights=source.directory is None)
        if format_rows:
            _print_format_comparison(format_rows)
    if profile_path and profile:
        save_profile(profile, profile_path)
        if not as_json:
            _print_profile_summary(profile, profile_path, source.name)
    return all(result.passed for result in check_results)


def _compare_draft_on_texts(
    model: LoadedModel[DeviceModelRunner], tokenized_texts: list[list[int]]
) -> list[DraftComparison]:
    token_ids_by_name = dict(zip(quality.EVALUATION_TEXTS, tokenized_texts))
    if not token_ids_by_name:
        token_ids_by_name = {"repeated ids": [0, 1, 2, 3] * 8}
    return [
        compare_draft_to_baseline(model, text_name, token_ids)
        for text_name, token_ids in token_ids_by_name.items()
    ]


def _measure_transformers_step_ms(
    source: ModelSource, device: Device, engine_info: EngineInfo
) -> float | None:
    """Return None if transformers is not installed, or the unquantized model might not fit."""
    if not importlib.util.find_spec("transformers"):  # a minimal GPU image may lack it
        return None
    unquantized_formats = ModelFormats.from_dtype(engine_info.dtype)
    weight_bytes = StepCostCounter(source.model_config, unquantized_formats).weight_bytes
    if device.get_available_bytes() <= 2 * weight_bytes:
        return None
    context_tokens = get_single_user_context_tokens(engine_info)
    return 1e3 * timing.time_transformers_generate(source, device, context_tokens)


def _print_check_results(headers: list[str], results: list[CheckResult]) -> None:
    print_table(headers, ([result.name, result.found, result.passed] for result in results))


def _print_step_speeds(step_speeds: list[StepSpeed], transformers_step_ms: float | None) -> None:
    print_table(SPEED_HEADERS, (speed.format_row() for speed in step_speeds))
    print_text("Whole steps, with sampling. Bytes and FLOPs are counted from shapes.")
    if transformers_step_ms:
        speedup = transformers_step_ms / step_speeds[0].step_ms
        print_text(
            f"transformers, unquantized, 1 user: {transformers_step_ms:.1f} ms a token, "
            f"{speedup:.1f}x ours."
        )


def _print_format_comparison(rows: list[FormatComparisonRow]) -> None:
    speed_headers = [f"Tokens/s\n{batch_size} x {CONTEXT_TOKENS}" for batch_size in BATCH_SIZES]
    size_headers = ["\nWeights", "\nKV", "Weights\nMB", "KV bytes\na token"]
    print_table(
        [*size_headers, *speed_headers, "\nKL", "Same top\ntoken"], map(_build_format_cells, rows)
    )
    has_kl = rows[0].kl is not None
    if not all(row.tokens_per_s for row in rows):
        print_text(
            "A format with no speed does not fit in the free memory. KL needs the first to fit."
        )
    elif not has_kl:
        print_text(
            "To see what quantization does to predictions, check real weights with their tokenizer,"
        )
        print_text(f"such as: batchscope check {DEFAULT_MODELS['cpu']}")
    if has_kl:
        print_text(
            "KL is the mean divergence of the next-token probabilities from the first row's,"
        )
        print_text("in nats, over a short text of prose and one of code. 0 is no change.")


def _build_format_cells(row: FormatComparisonRow) -> list[object]:
    cells: list[object] = [
        row.weights,
        row.kv_format,
        round(row.weight_bytes / 1e6),
        row.kv_bytes_per_token,
    ]
    for batch_size in BATCH_SIZES:
        cells.append(row.tokens_per_s[batch_size] if row.tokens_per_s else None)
    if row.kl is None:
        return [*cells, None, None]
    return [*cells, f"{row.kl:.4f}", f"{row.same_top_token:.1%}"]


def _print_draft_comparisons(comparisons: list[DraftComparison], has_random_weights: bool) -> None:
    print_table(
        ["1 user continues", "Tokens/s with the draft", "Without", "Draft tokens", "Accepted"],
        (
            [row.text, row.tokens_per_s, row.tokens_per_s_without, row.guesses, row.accepted]
            for row in comparisons
        ),
    )
    if has_random_weights:
        print_text("With random weights, the acceptance rate says nothing of a real model's.")


def _print_profile_summary(profile: MachineProfile, profile_path: Path, model_name: str) -> None:
    low_ratio, high_ratio = profile.fit_error_range
    print_text(
        f"Saved {profile_path}. 80% of the steps that it was fitted to lie "
        f"{low_ratio - 1:+.0%} to {high_ratio - 1:+.0%} from it."
    )
    if high_ratio > MAX_FIT_ERROR_RATIO * low_ratio:
        print_text("That is a poor fit. If other programs were running, stop them and save again.")
    print_text(f"Use it with: batchscope plan {model_name} --profile {profile_path}")
