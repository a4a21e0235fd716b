"""Reading traces, in their published formats and as spreadsheets export them."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from batchscope_client import ClientError
from batchscope_loadtest.workloads.traces import RequestTrace, read_trace
from support.sweeps import make_mooncake_trace

AZURE_HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
BURSTGPT_HEADER = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Log Type"
ROWS = [(0, 1200, 7), (1.5, 30, 1), (62.25, 600, 90)]  # (arrival time, prompt, output tokens)


def make_csv(header, *timestamps, row_format="{},{},{}"):
    """Return one row for each timestamp, with the token counts of `ROWS`."""
    rows = [
        row_format.format(timestamp, prompt_tokens, output_tokens)
        for timestamp, (_, prompt_tokens, output_tokens) in zip(timestamps, ROWS)
    ]
    return "\n".join([header, *rows])


def make_dated_csv(date, timestamp_format="{} {}"):
    times = ("18:17:03.5000000", "18:17:05.0000000", "18:18:05.7500000")
    return make_csv(AZURE_HEADER, *(timestamp_format.format(date, time) for time in times))


AZURE_CSV = make_dated_csv("2023-11-16")
MOONCAKE_JSONL = make_mooncake_trace(
    (500, 1200, 7, [0, 1, 2]), (2000, 30, 1, [3]), (62750, 600, 90, [0, 4])
)
EQUIVALENT_TRACES = {
    "Azure 2023": AZURE_CSV,
    "Azure 2024": make_csv(
        AZURE_HEADER,
        "2024-05-10 23:59:58.500000+00:00",
        "2024-05-11 00:00:00+00:00",
        "2024-05-11T02:01:00.75+02:00",
    ),
    "BurstGPT": make_csv(BURSTGPT_HEADER, 5, 6.5, 67.25, row_format="{},,3,GPT-4,{},{},API log"),
    "Mooncake": MOONCAKE_JSONL,
    "an array": f"[\n{MOONCAKE_JSONL.replace('\n', ',')}]",
    "keys in any case": MOONCAKE_JSONL.replace("input_length", "Input Length", 1),
    "numbers as text": make_mooncake_trace(
        *((str(1000 * time), f"{prompt}.0", output, ["1"]) for time, prompt, output in ROWS)
    ),
    "ms since 1970": make_csv(
        "timestamp,prompt_tokens,output_tokens", *(1.7e12 + 1e3 * row[0] for row in ROWS)
    ),
    "BOM and CRLF": ("\ufeff" + AZURE_CSV.replace("\n", "\r\n")).encode(),
    "UTF-16 and tabs": AZURE_CSV.replace(",", "\t").encode("utf-16"),
    "Windows-1252": make_csv(f"{AZURE_HEADER},Note", 0, 1.5, 62.25, row_format="{},{},{},é").encode(
        "cp1252"
    ),
    "a title, blank lines": "sep=,\nMy trace,,\n\n" + AZURE_CSV.lower().replace("\n", "\n \n,,\n"),
    "unsorted": "\n".join([AZURE_HEADER, *AZURE_CSV.split("\n")[:0:-1]]),
    "quotes": make_csv(AZURE_HEADER, 0, 1.5, 62.25, row_format='"{}","{:,}","{:.2E}"'),
    "German": AZURE_HEADER.replace(",", ";") + "\n999;1.200;7\n1.000,5;30;1\n1.061,25;600;90",
    "semicolons and points": make_csv(AZURE_HEADER, "1.125", "2.625", "63.3750").replace(",", ";"),
    "day first": make_dated_csv("16.11.2023"),
    "month first": make_dated_csv("11/16/23"),
    "either first, on one day": make_dated_csv("01/02/2024"),
    "a month's name": make_dated_csv("16 Nov 2023", "{} {} UTC"),
    "AM and PM": make_csv(
        AZURE_HEADER, "5/13/2024 11:59:58.5 AM", "5/13/2024 12:00:00 PM", "5/13/2024 12:01:00.75 PM"
    ),
}


def load_trace(tmp_path, content, filename="trace.txt"):
    path = tmp_path / filename
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


@pytest.mark.parametrize("content", EQUIVALENT_TRACES.values(), ids=EQUIVALENT_TRACES)
def test_every_format_yields_the_same_rows(tmp_path, content):
    trace = load_trace(tmp_path, content)
    rows = np.column_stack([trace.arrival_times, trace.prompt_tokens, trace.output_tokens])
    assert rows == approx(np.array(ROWS), abs=1e-6)


def test_failed_requests_are_skipped_and_counted(tmp_path):
    text = "Timestamp,Request tokens,Response tokens\n1,0,0\n5,9,3\n6,9,0\n8,4,2"
    trace = load_trace(tmp_path, gzip.compress(text.encode()), "trace.csv.gz")
    assert list(trace.arrival_times) == [0, 3]
    assert list(trace.output_tokens) == [3, 2]
    assert trace.skipped_row_count == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (AZURE_CSV.replace(",30,", ",n/a,"), "line 3: ContextTokens is 'n/a'"),
        (AZURE_CSV.replace(",30,", ",-30,"), "line 3: ContextTokens is '-30'"),
        (AZURE_CSV.replace(",30,", ",3.125,"), "line 3: ContextTokens is '3.125'"),
        (AZURE_CSV.replace(",30,1", ",30"), "line 3: GeneratedTokens is ''"),
        (AZURE_CSV.replace("1200", "1,200"), "line 2: 4 cells under a header of 3"),
        (f"Title\n\n{AZURE_CSV}\nTotal,1830,98", "line 7: TIMESTAMP is 'Total'"),
        (f"{AZURE_HEADER}\n" + "1,2,3\n" * 2000 + "nan,2,3", "line 2002: TIMESTAMP is 'nan'"),
        (make_csv(AZURE_HEADER, "17:04.0"), "line 2: TIMESTAMP is '17:04.0'"),
        (make_csv(AZURE_HEADER, "11/16/2023 18:17"), "line 2: .* with its seconds"),
        (AZURE_CSV.replace("05.0000000", "05+02:00"), "line 3: .* same form on every line"),
        (make_csv(AZURE_HEADER, "1/2/2024 23:59:59", "1/3/2024 0:00:01"), "line 2: .* in two ways"),
        (make_csv(AZURE_HEADER, "5", "1.118").replace(",", ";"), "line 3: .* in two ways"),
        (make_csv(AZURE_HEADER, 45246.7618, 45246.7619), "a spreadsheet's days"),
        (MOONCAKE_JSONL.replace('"output_length": 1,', ""), "line 2: lacks a reply's tokens"),
        (MOONCAKE_JSONL.replace("2000", "true"), "line 2: timestamp is True"),
        (MOONCAKE_JSONL.replace("[3]", '["x"]'), "line 2: hash_ids is"),
        (MOONCAKE_JSONL.replace("[3]", "[3, 4, 5]"), "line 2: 3 hash_ids for 30 tokens"),
        (MOONCAKE_JSONL[:-5], "line 3: not one JSON value"),
        ("[null]", "item 1: lacks a timestamp"),
        ("time,in,out\n1,2,3", "'time,in,out', which is neither JSON nor a known header"),
        (AZURE_HEADER, "holds no requests"),
        (f"{AZURE_HEADER}\n1,5,0", "has both a prompt and a reply"),
    ],
    ids=lambda value: value[-30:],
)
def test_the_error_locates_an_invalid_row(tmp_path, content, cause):
    with pytest.raises(ClientError, match=cause):
        load_trace(tmp_path, content)


def test_prompts_share_exactly_the_blocks_with_equal_hash_ids(tmp_path):
    rows = (9, 1100, 1, [7, 8, 9]), (5, 1030, 1, [7, 8, 0]), (7, 600, 1, [7]), (8, 600, 1, [7])
    trace = load_trace(tmp_path, make_mooncake_trace(*rows, (10, 600, 1), (11, 600, 1)))
    prompts = [trace.generate_token_ids(row) for row in range(6)]

    def count_prefix_tokens(first, second):
        return next(index for index, (a, b) in enumerate(zip(first, second)) if a != b)

    assert list(map(len, prompts)) == [1030, 600, 600, 1100, 600, 600]
    assert [count_prefix_tokens(prompts[0], other) for other in prompts[1:]] == [
        512,
        512,
        1024,
        0,
        0,
    ]
    assert (
        count_prefix_tokens(prompts[1], prompts[2]),
        count_prefix_tokens(prompts[4], prompts[5]),
    ) == (512, 0)
    assert count_prefix_tokens(prompts[0], trace.generate_token_ids(0, seed=1)) == 0
    assert (
        count_prefix_tokens(prompts[0], trace.select_rows(slice(3, 5)).generate_token_ids(0))
        == 1024
    )


@given(st.lists(st.integers(0, 600), min_size=1), st.integers(1, 5), st.sampled_from([0.25, 1, 2]))
def test_the_busiest_window_has_the_maximum_request_count(timestamps, minutes, time_scale):
    arrival_times = np.sort(timestamps) - float(min(timestamps))
    row_indices = np.arange(len(timestamps))  # stored as token counts, to identify selected rows
    trace = RequestTrace("t", arrival_times, prompt_tokens=row_indices, output_tokens=row_indices)
    max_request_count = max(
        sum(start <= timestamp < start + 60 * minutes for timestamp in timestamps)
        for start in timestamps
    )
    for window in (
        trace.select_busiest_window(minutes).scale_time(time_scale),
        trace.scale_time(time_scale).select_busiest_window(minutes),
    ):
        assert len(window) == max_request_count
        assert window.duration_seconds < 60 * minutes * time_scale
        original_times = window.start_offset_seconds + window.arrival_times / time_scale
        assert original_times == approx(arrival_times[window.prompt_tokens])
