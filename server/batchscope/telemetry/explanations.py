"""The live page's headline: the server's current bottleneck, and its explanation."""

from batchscope.cost_model.roofline import Bottleneck
from batchscope.telemetry.aggregator import StatsAggregator
from batchscope.telemetry.totals import EngineTotals

BOTTLENECK_EXPLANATIONS = {
    Bottleneck.WEIGHT_READS: "A step reads every weight once, however few users it serves, "
    "so added users would share that cost.",
    Bottleneck.KV_READS: "Each step reads every user's context from the KV cache, "
    "and batching does not make that cheaper.",
    Bottleneck.COMPUTE: "The batch takes the matrices past the ridge, where arithmetic "
    "takes longer than reading, so each added user slows the others.",
    Bottleneck.PREFILL: "Prompts are being read, and a reply cannot start until its prompt is in.",
    Bottleneck.KV_CAPACITY: "The KV cache is out of room, so requests wait or are preempted.",
    Bottleneck.MAX_BATCH_SIZE: "No more sequences are allowed in a step, "
    "so the rest wait their turn.",
    Bottleneck.HOST_OVERHEAD: "The device spends more time waiting for Python "
    "than on any part of the model.",
}
MOE_WEIGHTS_EXPLANATION = (
    "A step reads each expert that any of its tokens needs, so users share little of that cost "
    "until nearly all are read."
)
# A status is a headline and an explanation.
RESTARTING_STATUS = ("The engine is restarting.", "Open requests will go on from their last token.")
SWITCHING_STATUS = (
    "Loading another setting.",
    "Open replies end, and the figures then start afresh.",
)
QUEUEING_BOTTLENECKS = (Bottleneck.PREFILL, Bottleneck.KV_CAPACITY, Bottleneck.MAX_BATCH_SIZE)
NOTICEABLE_SECONDS = 0.1


def explain_bottleneck(
    aggregator: StatsAggregator,
    recent_totals: EngineTotals,
    open_request_count: int,
    longest_wait_seconds: float,
) -> tuple[str, str]:
    """Returns the headline and the explanation."""
    if stall_seconds := aggregator.stall_seconds:
        explanation = "It is inside a very long step, or it has stalled."
        return f"The engine has been silent for {stall_seconds:.0f} s.", explanation

    is_busy = open_request_count > 0 or aggregator.idle_seconds_since_step < NOTICEABLE_SECONDS
    bottleneck = recent_totals.bottleneck
    if is_busy and bottleneck:
        explanation = BOTTLENECK_EXPLANATIONS[bottleneck]
        if bottleneck is Bottleneck.WEIGHT_READS and aggregator.counter.model_config.moe_config:
            explanation = MOE_WEIGHTS_EXPLANATION
        if bottleneck in QUEUEING_BOTTLENECKS and longest_wait_seconds >= NOTICEABLE_SECONDS:
            explanation += f" Longest wait for a first token: {longest_wait_seconds:.1f} s."
        article = "the " if bottleneck is Bottleneck.MAX_BATCH_SIZE else ""
        return f"Limited by {article}{bottleneck}.", explanation
    if open_request_count:
        return "Starting.", "Requests are open, and their next step has not finished yet."
    return "Idle.", "No requests are running, not counting the playground's. The bill still runs."
