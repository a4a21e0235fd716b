"""Grouping a trace replay into intervals, and describing when the targets were missed."""

from batchscope_loadtest.sweep.intervals import describe_misses
from support.sweeps import INTERVAL_TARGETS, make_trace_intervals


def test_misses_are_attributed_to_their_intervals():
    intervals = make_trace_intervals()
    assert sum(sum(interval.outcomes.values()) for interval in intervals) == 1000
    assert intervals[14].outcomes == {"TTFT": 11, "TTFT and TPOT": 9}
    assert intervals[35].outcomes == {"too long": 5, "errors": 15}
    summary, table = describe_misses(
        intervals, INTERVAL_TARGETS, start_offset_seconds=3600, time_scale=0.5
    )
    assert "in 6 of the 50 intervals of 2 s" in summary
    assert table == {
        "When": ["0:20 to 0:30", "1:10 to 1:12"],
        "In the file": ["1:00:40 to 1:01:00", "1:02:20 to 1:02:24"],
        "Requests": [100, 20],
        "Missed": [100, 20],
        "Most often": ["TTFT", "errors"],
        "TTFT max": [2000, None],
        "TPOT max": [100, None],
    }
    assert describe_misses(intervals[:10], INTERVAL_TARGETS)[1] == {}
