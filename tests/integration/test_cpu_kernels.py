"""The cpu backend with different numbers of threads."""

import torch

from batchscope.backends import make_backend
from batchscope.backends.device import Device
from batchscope.model.loading.source import find_model_config
from batchscope.model_config.workload import StepLimits
from batchscope.worker.kernel_check import SEQUENCE_LENGTH, build_small_decoder, run_chunks


def compute_logits(thread_count):
    backend = make_backend(
        "cpu",
        Device(torch.bfloat16, thread_count=thread_count),
        find_model_config("smollm2-135m"),
        StepLimits(max_tokens=1, max_sequences=1, max_logit_rows=1, max_context_tokens=32),
    )
    decoder = build_small_decoder(
        backend, "cpu", max_step_tokens=SEQUENCE_LENGTH + 8, max_sequences=3
    )
    # Each chunk is (sequence index, start position, end position).
    return run_chunks(decoder, [(0, 0, SEQUENCE_LENGTH), (1, 0, 3)])


def test_logits_are_bit_identical_for_any_thread_count():
    expected = compute_logits(thread_count=1)
    assert compute_logits(thread_count=2).equal(expected)
    assert compute_logits(thread_count=5).equal(expected)
