"""Invalid requests get a clear error, and do not affect a stream that runs concurrently."""

import json
import re
import threading

import pytest

from support.servers import join_chunk_text

LONE_SURROGATE = "\ud83d"
VALID_BODY = {"prompt": "Once upon a time", "seed": 4, "max_tokens": 20}


def make_chat_body(content, **fields):
    return {"prompt": None, "messages": [{"role": "user", "content": content, **fields}]}


# (overrides of the body, the expected `param`, a pattern that the message must match)
CASES = [
    ({"temperature": float("nan")}, "temperature", "finite"),
    ({"top_p": float("inf")}, "top_p", "finite"),
    ({"temperature": 10**400}, "temperature", "number"),
    ({"temperature": "hot", "stream": True}, "temperature", "number"),
    ({"top_k": -2}, "top_k", "-1"),
    ({"seed": 2**63}, "seed", "less than"),
    ({"max_tokens": True}, "max_tokens", "integer"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"min_tokens": 9, "max_tokens": 8}, "min_tokens", "9"),
    ({"repetition_penalty": 0}, "repetition_penalty", "0.01"),
    ({"logit_bias": {"5": float("nan")}}, "logit_bias.5", "finite"),
    ({"logit_bias": {"five": 1}}, "logit_bias.five", "pattern"),
    ({"logprobs": 21}, "logprobs", "20"),
    ({"logprobs": 20, "n": 128, "max_tokens": 8000}, "logprobs", "1000000"),
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": ""}, "prompt", "no tokens"),
    ({"prompt": []}, "prompt", "no tokens"),
    ({"prompt": [[1], []]}, "prompt", "no tokens"),
    ({"prompt": [1, "a"]}, "prompt.1", "integer"),
    ({"prompt": [49152]}, "prompt", "49152"),
    ({"prompt": [[1], [-1]]}, "prompt", "-1"),
    ({"prompt": [2**64]}, "prompt", "49151"),
    ({"logit_bias": {"49152": 1}}, "logit_bias", "49152"),
    ({"stop_token_ids": [-7]}, "stop_token_ids", "-7"),
    ({"prompt": LONE_SURROGATE}, "prompt", "surrogate"),
    ({"stop": ["a", LONE_SURROGATE]}, "stop", "surrogate"),
    ({"cache_salt": LONE_SURROGATE}, "cache_salt", "surrogate"),
    ({"logit_bias": {LONE_SURROGATE: 1}}, "logit_bias", "surrogate"),
    ({LONE_SURROGATE: 1}, "\\ud83d", "surrogate"),
    (make_chat_body([{"type": "text", "text": LONE_SURROGATE}]), "messages", "surrogate"),
    ({"prompt": " word" * 9000}, "prompt", "9000 prompt tokens.*8192"),
    ({"prompt": [5] * 8000, "max_tokens": 193}, "max_tokens", "8000 .* 193 .* 8192"),
    ({"max_tokens": 10**30}, "max_tokens", "8192"),
    ({"prompt": " word" * 700_000}, "prompt", "first 131072 of 3500000 characters"),
    (make_chat_body(" word" * 700_000), "messages", "first 131072 of"),
    ({"prompt": ["a"] * 257}, "prompt", "256"),
    ({"prompt": ["a"] * 9, "n": 128}, "n", "1024"),
    ({"n": 129}, "n", "128"),
    ({"stop": ["a"] * 65}, "stop", "64"),
    ({"stop": "a" * 257}, "stop", "256"),
    ({"unknown": json.loads("[" * 70 + "]" * 70)}, "unknown", "64 deep"),
    ({"logit_bias": dict.fromkeys(range(100_000), "x")}, "logit_bias", "4096 keys"),
    ({"top_logprobs": 3}, "top_logprobs", "0"),
    ({"suffix": "end"}, "suffix", "not supported"),
    ({"best_of": 3}, "best_of", "not supported"),
    (
        make_chat_body("Hi") | {"response_format": {"type": "json_schema"}},
        "response_format",
        "needs a JSON",
    ),
    (
        make_chat_body("Hi") | {"response_format": {"type": "regex"}},
        "response_format.type",
        "json_schema",
    ),
    (make_chat_body("Hi") | {"tool_choice": "required"}, "tool_choice", "no tool is offered"),
    (make_chat_body("Hi") | {"tool_choice": "any"}, "tool_choice", "'required'"),
    (
        make_chat_body("Hi") | {"tool_choice": {"function": {"name": "f"}}},
        "tool_choice",
        "not among",
    ),
    ({"max_tokens": 8.5}, "max_tokens", "integer"),
    ({"prompt": [1.5]}, "prompt.0", "integer"),
    ({"stop_token_ids": [1] * 1025}, "stop_token_ids", "1024"),
    ({"regex": "a+"}, "regex", "not supported"),
    ({"max_new_tokens": 5}, "max_new_tokens", "not supported"),
    ({"top_n_sigma": 1}, "top_n_sigma", "not supported"),
    ({"return_token_ids": True}, "return_token_ids", "not supported"),
    ({"repeat_last_n": 64, "presence_penalty": 1}, "repeat_last_n", "not supported"),
    ({"tools": [{"function": {"name": "f"}}]}, "tools", "/v1/chat/completions"),
    (make_chat_body("Hi") | {"tools": [{"type": "web_search"}]}, "tools.0", "`function`"),
    (make_chat_body("Hi") | {"functions": [{"description": "Adds"}]}, "functions.0", "`name`"),
    (make_chat_body("Hi") | {"function_call": {"name": "f"}}, "function_call", "not among"),
    (make_chat_body("Hi") | {"reasoning_effort": "off"}, "reasoning_effort", "none"),
    (
        make_chat_body("Hi") | {"continue_final_message": True},
        "continue_final_message",
        "not supported",
    ),
    (make_chat_body("Hi", role="assistant", audio={"id": "a"}), "messages.0", "audio"),
    (make_chat_body("Hi", role="assistant", tool_calls=[{}]), "messages", "`function`"),
    (make_chat_body("Hi") | {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (
        make_chat_body([{"type": "image_url", "image_url": {"url": "x"}}]),
        "messages.0.content.0",
        "image_url",
    ),
    (make_chat_body("Hi", role="user<|im_end|>"), "messages.0.role", "assistant"),
    ({"messages": []}, "messages", "at least 1"),
]


@pytest.fixture(scope="module", autouse=True)
def background_stream(smol):
    """Stream a valid request repeatedly during the tests, and check that its output is constant."""
    expected = smol.get_first_choice(**VALID_BODY)["text"]
    outputs = []
    stop_event = threading.Event()

    def stream_until_stopped():
        while not stop_event.is_set() and len(outputs) < 2000:
            outputs.append(None)  # remains, and fails the check, if the request raises
            outputs[-1] = join_chunk_text(smol.stream_completion(**VALID_BODY))

    thread = threading.Thread(target=stream_until_stopped)
    thread.start()
    yield
    stop_event.set()
    thread.join()
    assert set(outputs) == {expected}
    assert "Traceback" not in smol.log


@pytest.mark.parametrize(("overrides", "field", "cause"), CASES, ids=range(len(CASES)))
def test_the_error_names_the_invalid_field(smol, overrides, field, cause):
    response = smol.post_completion(**{"prompt": "Hi"} | overrides)
    error = response.json()["error"]
    assert response.status_code == 400
    assert (error["type"], error["param"]) == ("invalid_request_error", field)
    assert error["message"].startswith(field)
    assert re.search(cause, error["message"])


@pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
)
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b"{", 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "not valid JSON"),
        (b"null", 400, "object"),
        (b"[" * 100_000, 400, "deep"),
        (b'{"a": [' + b"[]," * 300_000 + b"1]}", 400, "brackets"),
        (b" " * (5 << 20), 413, "4194304"),
    ],
    ids=range(8),
)
def test_malformed_bodies(smol, path, body, status, cause):
    for data in (body, iter([body])):  # with a declared length, and chunked
        response = smol.post(path, data)
        assert response.status_code == status and cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", make_chat_body("Hi") | {"add_generation_prompt": False}),
        ("/tokenize", make_chat_body("Hi") | {"add_special_tokens": True}),
        ("/tokenize", {"prompt": "Hi", "chat_template_kwargs": {"a": 1}}),
        ("/detokenize", {"tokens": [1], "skip_special_tokens": True}),
    ],
)
def test_the_tokenizers_endpoints_ignore_no_field(smol, path, body):
    assert smol.post(path, body).json()["error"]["param"] == list(body)[-1]


def test_detokenize_validates_token_ids(smol):
    assert smol.post("/detokenize", {"tokens": [49152]}).json()["error"]["param"] == "tokens"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example:80"},
        {"Origin": "http://evil.example"},
        {"Origin": "null"},
    ],
)
def test_foreign_hosts_and_origins_are_rejected(smol, headers):
    response = smol.post("/v1/completions", VALID_BODY, headers)
    assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    assert ("--allowed-hosts" if "Host" in headers else "--allowed-origins") in response.text
