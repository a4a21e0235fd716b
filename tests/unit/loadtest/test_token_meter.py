"""The per-second token counts behind Locust's throughput chart."""

import json

import pytest
from pytest import approx

from batchscope_client.stream import ResponseStream
from batchscope_loadtest.locust.token_meter import ThroughputLog, TokenCounter


class FakeStatsEntry:
    """Records the values that would go to a Locust `StatsEntry`."""

    def __init__(self):
        self.values = []

    def log(self, value, content_length):
        self.values.append(value)

    def reset(self):
        self.values.clear()


@pytest.mark.parametrize("tokens_per_chunk", [1, 4])
def test_tokens_are_counted_in_the_second_of_their_arrival(monkeypatch, tokens_per_chunk):
    now = 100.0
    monkeypatch.setattr("time.perf_counter", lambda: now)
    entry = FakeStatsEntry()
    token_counter = TokenCounter()
    throughput_log = ThroughputLog()

    def feed_chunks(stream, chunk_count):
        """Feed ten chunks a second, and report after each."""
        nonlocal now
        for _ in range(chunk_count):
            now += 0.05
            token_counter.feed_stream(stream, b'data: {"choices": [{"text": "a"}]}\n\n')
            now += 0.05
            throughput_log.add_report(token_counter.flush_report())
            throughput_log.write_to_entry(entry, delay_seconds=0)

    first_stream = ResponseStream()
    feed_chunks(first_stream, 31)
    assert entry.values == [10] * 3  # until usage arrives, a chunk counts as one token
    final_chunk = {
        "choices": [{"finish_reason": "length"}],
        "usage": {"completion_tokens": 31 * tokens_per_chunk},
    }
    token_counter.feed_stream(first_stream, f"data: {json.dumps(final_chunk)}\n\n".encode())
    first_stream.close()
    token_counter.finalize_stream(first_stream)

    second_stream = ResponseStream()
    feed_chunks(second_stream, 14)
    assert entry.values == [10 * tokens_per_chunk] * 4
    throughput_log.mark_stopped()  # while the second stream is still open
    throughput_log.write_to_entry(entry, delay_seconds=0)
    assert entry.values == [10 * tokens_per_chunk] * 4
    assert throughput_log.elapsed_seconds == approx(4.5)
