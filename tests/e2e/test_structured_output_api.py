"""Schemas, tools and reasoning through a real server, with the openai SDK."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from batchscope_client.stream import ResponseStream
from support.checkpoints import CHATML_TEMPLATE, make_byte_tokenizer, save_checkpoint
from support.servers import FAULT_INJECTION_ENV, SMOLLM2_MODEL_ID, ServerProcess, join_chunk_text

MESSAGES = [{"role": "user", "content": "Hi"}]
END_THINK_TOKEN_ID = 258
TOOL_CALL_TOKEN_ID = 259


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: str = pydantic.Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


class Report(pydantic.BaseModel):
    degrees: int


WEATHER_TOOL = openai.pydantic_function_tool(Weather, name="weather")
WEATHER_FORMAT = {
    "type": "json_schema",
    "json_schema": {"schema": WEATHER_TOOL["function"]["parameters"]},
}


def make_openai_client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def reasoning_server(tmp_path_factory):
    """Random weights. The template ends with <think>, and two of the tags are special tokens."""
    tokenizer = make_byte_tokenizer(CHATML_TEMPLATE + "<think>\n")
    tokenizer.add_special_tokens({"additional_special_tokens": ["</think>", "<tool_call>"]})
    sizes = {"vocab_size": 260, "max_position_embeddings": 2048}
    directory = save_checkpoint(tmp_path_factory.mktemp("reasoning"), tokenizer=tokenizer, **sizes)
    with ServerProcess(directory, env=FAULT_INJECTION_ENV) as server:
        yield server


def test_the_sdk_parses_a_response(smol):
    body = {
        "model": SMOLLM2_MODEL_ID,
        "messages": [{"role": "user", "content": "Weather in Paris?"}],
    }
    completions = make_openai_client(smol).chat.completions
    response = completions.parse(
        **body, response_format=Weather, n=3, temperature=2, stop=['"', "}"]
    )
    assert [type(choice.message.parsed) for choice in response.choices] == [Weather] * 3
    closing_brace_id = smol.post("/tokenize", {"prompt": "}"}).json()["tokens"][0]
    response = completions.create(
        **body,
        response_format={"type": "json_object"},
        temperature=0,
        logit_bias={closing_brace_id: 100},
    )
    assert json.loads(response.choices[0].message.content) == {}


def test_a_tool_loop_of_two_turns(smol):
    completions = make_openai_client(smol).chat.completions
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    body = {
        "model": SMOLLM2_MODEL_ID,
        "messages": messages,
        "tools": [WEATHER_TOOL],
        "temperature": 0,
    }
    force_one_call = {"tool_choice": "required", "parallel_tool_calls": False}
    [first] = completions.parse(**body, **force_one_call).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert call.function.parsed_arguments.city == "Paris"
    with completions.stream(**body, **force_one_call) as stream:
        [streamed] = stream.get_final_completion().choices
    [streamed_call] = streamed.message.tool_calls
    assert (streamed.finish_reason, streamed_call.function) == ("tool_calls", call.function)
    assert streamed_call.id != call.id

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Paris."}
    messages += [first.message, result]
    [second] = completions.parse(**body, tool_choice="none", response_format=Report).choices
    assert (second.finish_reason, second.message.parsed.degrees) == ("stop", 17)


def test_a_schema_applies_after_the_reasoning_and_survives_a_restart(reasoning_server):
    body = {
        "messages": MESSAGES,
        "response_format": WEATHER_FORMAT,
        "seed": 1,
        "logit_bias": {END_THINK_TOKEN_ID: 3},
        "ignore_eos": True,
        "stop_token_ids": [1],
        "max_tokens": 900,
    }
    choice = reasoning_server.get_first_choice(**body)
    message = choice["message"]
    Weather.model_validate_json(message["content"])
    assert message["reasoning_content"] and choice["finish_reason"] == "stop"

    chunks = []
    for chunk in reasoning_server.stream_completion(**body):
        chunks.append(chunk)
        starts_json = join_chunk_text([chunk]) == "{" and join_chunk_text(chunks).strip() == "{"
        if starts_json:
            reasoning_server.engine_process.kill()
    assert join_chunk_text(chunks) == message["content"]
    assert reasoning_server.get_metric("engine_restarts_total") == 1
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks[:-1]]
    streamed_reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas)
    assert streamed_reasoning == message["reasoning_content"]

    message = reasoning_server.get_first_choice(**body, reasoning_effort="none")["message"]
    assert Weather.model_validate_json(message["content"]) and "reasoning_content" not in message
    message = reasoning_server.get_first_choice(
        messages=MESSAGES, max_tokens=9, seed=1, reasoning_format="none"
    )["message"]
    assert message["content"] and "reasoning_content" not in message


def test_every_way_to_force_a_call(reasoning_server):
    [quote_id] = reasoning_server.post("/tokenize", {"prompt": '"'}).json()["tokens"]

    def get_choice(**fields):
        fields = {"seed": 1, "logit_bias": {quote_id: 9}, "max_tokens": 400} | fields
        return reasoning_server.get_first_choice(
            messages=MESSAGES, reasoning_effort="none", **fields
        )

    function = WEATHER_TOOL["function"]
    shell_tool = {"type": "custom", "custom": {"name": "sh"}}
    allowed_tools = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [WEATHER_TOOL]},
    }
    for fields in (
        {"tools": [shell_tool, WEATHER_TOOL], "tool_choice": {"function": {"name": "weather"}}},
        {
            "tools": [shell_tool, WEATHER_TOOL],
            "tool_choice": allowed_tools,
            "parallel_tool_calls": False,
        },
        {
            "tools": [WEATHER_TOOL],
            "parallel_tool_calls": False,
            "logit_bias": {TOOL_CALL_TOKEN_ID: 100},
        },  # strict
    ):
        [call] = get_choice(**fields)["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), function["parameters"])
    legacy_choice = get_choice(functions=[function], function_call={"name": "weather"})
    assert (
        legacy_choice["finish_reason"] == "function_call"
        and legacy_choice["message"]["function_call"]["name"]
    )
    [call] = get_choice(tools=[shell_tool, WEATHER_TOOL], tool_choice=shell_tool)["message"][
        "tool_calls"
    ]
    assert (call["type"], call["custom"].keys()) == ("custom", {"name", "input"})
    truncated = get_choice(tools=[WEATHER_TOOL], tool_choice="required", max_tokens=5)
    assert (truncated["finish_reason"], truncated["message"]["content"][:4]) == ("length", "<too")


def test_the_client_times_the_tokens_of_a_call(reasoning_server):
    body = {
        "messages": MESSAGES,
        "tools": [WEATHER_TOOL],
        "tool_choice": WEATHER_TOOL,
        "reasoning_effort": "none",
    }
    response = reasoning_server.post_completion(
        **body, stream=True, stream_options={"include_usage": True}
    )
    stream = ResponseStream(arrival_time=0.0)
    for data in response.iter_content(None):
        stream.feed_bytes(data)
    stream.close()
    assert not stream.error and len(stream.chunk_times) >= stream.output_tokens - 2 > 20


def test_an_unsupported_schema_is_rejected_before_streaming_starts(reasoning_server):
    unsupported_schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [WEATHER_TOOL, {"function": {"name": "bad", "parameters": unsupported_schema}}]
    response = reasoning_server.post_completion(
        messages=MESSAGES, tools=tools, tool_choice="required", stream=True
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "tools")
    assert "'bad'" in error["message"] and "uniqueItems" in error["message"]
    assert reasoning_server.post_completion(
        messages=MESSAGES, tools=tools, max_tokens=1
    ).ok  # no grammar is enforced


def test_a_plain_completion_takes_a_schema_too(reasoning_server):
    Weather.model_validate_json(
        reasoning_server.get_first_choice(
            prompt="Hi", response_format=WEATHER_FORMAT, max_tokens=900
        )["text"]
    )


def test_unsupported_routes_return_an_explanation(reasoning_server):
    with pytest.raises(openai.NotFoundError, match=r"/v1/responses.*Use /v1/chat/completions"):
        make_openai_client(reasoning_server).responses.create(model="any", input="Hi")
    with pytest.raises(openai.NotFoundError, match="no embedding models"):
        make_openai_client(reasoning_server).embeddings.create(model="any", input="Hi")
