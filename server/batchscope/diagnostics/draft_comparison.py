"""Runs one request with and without speculative decoding, and compares output and speed."""

import secrets
import time
from dataclasses import dataclass

from batchscope.engine.factory import LoadedModel
from batchscope.engine.in_process import InProcessEngine
from batchscope.protocol import EngineReport
from batchscope.scheduler.sequence import SamplingParams
from batchscope.worker.model_runner import DeviceModelRunner

PROMPT_TOKENS = 128
OUTPUT_TOKENS = 96


@dataclass(frozen=True)
class DraftComparison:
    """At batch size 1, prefill included. The field names are keys of `check --json`."""

    text: str  # the name of the evaluation text
    same_output: bool  # tokens and logprobs
    tokens_per_s: float
    tokens_per_s_without: float  # without speculative decoding
    guesses: int  # the number of draft tokens
    accepted: int  # the number of accepted draft tokens


def compare_draft_to_baseline(
    model: LoadedModel[DeviceModelRunner], text_name: str, token_ids: list[int]
) -> DraftComparison:
    """Continues the start of `token_ids`, first without speculative decoding and then with it."""
    context_tokens = model.engine_info.max_model_len
    prompt_token_ids = token_ids[: max(1, min(PROMPT_TOKENS, context_tokens // 2))]
    output_tokens = min(OUTPUT_TOKENS, context_tokens - len(prompt_token_ids))
    in_process = InProcessEngine(model)
    speculative_decoder = in_process.engine.speculative_decoder
    assert speculative_decoder, "the model was loaded without --draft"

    def generate_output() -> tuple[float, list[EngineReport]]:
        start_time = time.perf_counter()
        sampling_params = SamplingParams(
            max_tokens=output_tokens,
            temperature=0.7,
            top_p=0.95,
            logprobs=0,
            cache_salt=secrets.token_hex(8),
        )
        in_process.add_sequence(0, prompt_token_ids, sampling_params)
        reports = in_process.run_until_idle()
        return output_tokens / (time.perf_counter() - start_time), reports

    in_process.engine.speculative_decoder = None
    baseline_tokens_per_s, baseline_reports = generate_output()
    # As in a running server, the policy starts with a fitted step-time model.
    for report in baseline_reports:
        if report.step:
            speculative_decoder.observe_step(report.step.workload, report.step.seconds)
    in_process.engine.speculative_decoder = speculative_decoder
    tokens_per_s, reports = generate_output()

    baseline_outputs = [output for report in baseline_reports for output in report.outputs]
    outputs = [output for report in reports for output in report.outputs]
    return DraftComparison(
        text=text_name,
        same_output=outputs == baseline_outputs,
        tokens_per_s=tokens_per_s,
        tokens_per_s_without=baseline_tokens_per_s,
        guesses=sum(report.step.workload.draft_token_count for report in reports if report.step),
        accepted=sum(len(report.outputs) - 1 for report in reports if report.outputs),
    )
