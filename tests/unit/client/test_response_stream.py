"""Parsing server-sent events into a `ResponseStream`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchscope_client.stream import ResponseStream

CHUNKS = [
    {"choices": [{"delta": {"role": "assistant", "content": None}}]},
    {"choices": [{"delta": {"content": "Grüße "}}]},
    {"choices": [{"delta": {"content": "世界"}}]},
    {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 5}},
]


def encode_sse(chunks, newline="\n"):
    lines = [
        ": keep-alive",
        *(f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks),
        "data: [DONE]",
    ]
    return "".join(line + 2 * newline for line in lines).encode()


@given(st.integers(1, 400), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_may_be_split_at_any_byte_and_a_chunk_is_not_a_token(read_size, newline):
    data = encode_sse(CHUNKS, newline)
    stream = ResponseStream()
    text = ""
    for offset in range(0, len(data), read_size):
        text += stream.feed_bytes(data[offset : offset + read_size])
    stream.close()
    assert text == "Grüße 世界"
    assert len(stream.chunk_times) == 2
    assert stream.output_tokens == 5
    assert stream.error is None


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (encode_sse(CHUNKS[:2]), "ended before"),
        (encode_sse([*CHUNKS[:2], {"error": {"message": "it broke"}}]), "it broke"),
        (b"data: <html>\n\n" + encode_sse(CHUNKS), "not a completion"),
        (b"<html>Sign in</html>", "not a completion: <html>Sign in"),
        (b'{"error": {"message": "no \\u001b[2Jroom"}}', "no [2Jroom"),
        (b'error: {"code": 500, "message": "it broke"}\n\n', "it broke"),
    ],
)
def test_a_malformed_stream_is_an_error(data, error):
    stream = ResponseStream()
    stream.feed_bytes(data)
    stream.close()
    assert error in stream.error


def test_unusual_but_valid_events():
    stream = ResponseStream()
    text = stream.feed_bytes(
        b'\xef\xbb\xbfid: 1\ndata:{"choices": null, "usage": {"completion_tokens": null}}\n\n'
        b'data: {"choices":\ndata: [{"text": "a"}]}\n\n'
        b'data: {"choices": [{"text": "b", "finish_reason": "stop"}]}'
    )
    assert (text + stream.close(), stream.output_tokens, stream.error) == ("ab", 2, None)
