"""Collects and reads an engine's reports."""

from batchscope.protocol import EngineReport
from batchscope.telemetry.accounting import RequestAccounting, TrackedSequence


def collect_reports(reports):
    """Returns a `send_event` that appends the engine's reports to `reports`."""

    def send_event(event):
        if isinstance(event, EngineReport):
            reports.append(event)

    return send_event


def count_accepted_tokens(report):
    """A sequence's tokens beyond the first in one report follow accepted draft tokens."""
    sequence_ids = [output.sequence_id for output in report.outputs if output.token_id is not None]
    return len(sequence_ids) - len(set(sequence_ids))


def compute_iteration_stats(reports, prompt_lengths):
    """Returns the IterationStats of each report, with every output delivered. `prompt_lengths` is
    indexed by sequence id."""
    accounting = RequestAccounting()
    for sequence_id, num_prompt_tokens in enumerate(prompt_lengths):
        accounting.sequences[sequence_id] = TrackedSequence(
            arrival_time=0.0, num_prompt_tokens=num_prompt_tokens, is_prompt_only=False
        )
    return [accounting.compute_stats(report, report.outputs) for report in reports]
