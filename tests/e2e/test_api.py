"""The OpenAI API on the real model, through the openai SDK where a user would use it."""

import asyncio
import itertools
import math
import time

import openai
import pytest
import requests
import torch
from transformers import AutoTokenizer

from support.checkpoints import compute_reference_logits
from support.servers import SMOLLM2_MODEL_ID, ServerProcess, join_chunk_text

FRANCE_PROMPT = "The capital of France is"
FRANCE_MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY_PARAMS = {"temperature": 0, "max_tokens": 12}
GIRAFFE_TOKEN_IDS = [10813, 116, 236]  # the three tokens of one character
ECHO_PROMPT = "Batching lets many requests share one read of the weights. " * 14


@pytest.fixture(scope="module")
def openai_client(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def hf_tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2_MODEL_ID)


@pytest.fixture(scope="module")
def reference_prompt_logprobs(hf_tokenizer):
    """The logprob of each token of `ECHO_PROMPT` after the first, according to transformers."""
    token_ids = hf_tokenizer(ECHO_PROMPT).input_ids
    logprobs = compute_reference_logits(SMOLLM2_MODEL_ID, token_ids).log_softmax(1)
    return logprobs[range(len(token_ids) - 1), token_ids[1:]]


def stream_chunks(server, **body):
    """Return every chunk of a streamed completion, without the final "[DONE]"."""
    return list(server.stream_completion(**body))[:-1]


def test_the_sdk_sync_async_and_streamed(smol, openai_client):
    [model] = openai_client.models.list()
    assert (
        model.id
        == model.root
        == SMOLLM2_MODEL_ID
        == openai_client.models.retrieve(SMOLLM2_MODEL_ID).id
    )
    body = {"model": SMOLLM2_MODEL_ID, "messages": FRANCE_MESSAGES, "temperature": 0}
    choice = openai_client.chat.completions.create(**body).choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    with openai_client.chat.completions.stream(**body) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content

    async def stream_text():
        async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="unused") as client:
            stream = await client.completions.create(
                model=SMOLLM2_MODEL_ID, prompt=FRANCE_PROMPT, stream=True, **GREEDY_PARAMS
            )
            return "".join([chunk.choices[0].text async for chunk in stream])

    text = (
        openai_client.completions.create(
            model=SMOLLM2_MODEL_ID, prompt=FRANCE_PROMPT, **GREEDY_PARAMS
        )
        .choices[0]
        .text
    )
    assert asyncio.run(stream_text()) == text and text.startswith(" Paris")
    with pytest.raises(openai.BadRequestError, match="temperature"):
        openai_client.completions.create(
            model=SMOLLM2_MODEL_ID, prompt=FRANCE_PROMPT, temperature=-1
        )


@pytest.mark.parametrize(
    "sampling_params",
    [{"temperature": 1e-4}, {"temperature": 5e-324}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
)
def test_extreme_sampling_params_are_greedy(smol, sampling_params):
    choices = smol.get_completion(prompt=FRANCE_PROMPT, max_tokens=1, n=16, **sampling_params)[
        "choices"
    ]
    assert {(choice["text"], choice["finish_reason"]) for choice in choices} == {
        (" Paris", "length")
    }


@pytest.mark.parametrize(
    "no_op_fields",
    [
        {"top_k": 9999999},
        {"top_k": 10**40},
        {"top_k": 0},
        {"top_k": -1},
        dict.fromkeys(
            [
                "temperature",
                "stop",
                "n",
                "logprobs",
                "logit_bias",
                "stream",
                "stream_options",
                "suffix",
            ]
        ),
        {"no_such_field": {"a": [1]}, "user": "me", "model": "any"},
        {"max_tokens": 10.0, "n": 1.0, "top_k": -1.0, "stop_token_ids": [2.0], "top_p": 1.0},
        {"repeat_last_n": 64, "top_n_sigma": -1, "store": True, "metadata": {"a": "b"}},
        {"best_of": 1, "stop": [""], "response_format": {"type": "text"}, "repetition_penalty": 1},
    ],
    ids=str,
)
def test_fields_that_change_nothing(smol, no_op_fields):
    body = {"prompt": "Once upon", "seed": 2**63 - 1, "max_tokens": 10}
    assert smol.get_first_choice(**body | no_op_fields) == smol.get_first_choice(**body)


def test_all_four_prompt_forms_and_n(smol, hf_tokenizer):
    texts = [FRANCE_PROMPT, "One, two,"]
    token_ids = hf_tokenizer(texts).input_ids
    body = {"seed": -5, "max_tokens": 8, "ignore_eos": True}
    expected = [smol.get_first_choice(prompt=text, **body)["text"] for text in texts]
    assert [smol.get_first_choice(prompt=ids, **body)["text"] for ids in token_ids] == expected
    float_ids = list(map(float, token_ids[0]))
    assert smol.get_first_choice(prompt=[float_ids], **body)["text"] == expected[0]

    for prompts in (texts, token_ids):
        response = smol.get_completion(prompt=prompts, n=3, **body)
        assert [choice["index"] for choice in response["choices"]] == list(range(6))
        outputs = [choice["text"] for choice in response["choices"]]
        assert outputs[::3] == expected and len(set(outputs)) > 3
        assert response["usage"]["prompt_tokens"] == sum(map(len, token_ids))
        assert response["usage"]["completion_tokens"] == 48

    chunks = stream_chunks(smol, prompt=texts, n=3, **body)
    assert {chunk["object"] for chunk in chunks} == {"text_completion"}
    for index, output in enumerate(outputs):
        choice_chunks = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert join_chunk_text(choice_chunks) == output


def test_the_structure_of_a_stream(smol):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {
        "messages": FRANCE_MESSAGES,
        "max_completion_tokens": 4,
        "max_tokens": 9,
        "temperature": 0,
    }
    *token_chunks, usage_chunk, terminator = smol.stream_completion(**body, stream_options=options)
    assert (usage_chunk["choices"], usage_chunk["usage"]["completion_tokens"]) == ([], 4)
    assert terminator == "[DONE]"
    assert [chunk["usage"]["completion_tokens"] for chunk in token_chunks] == [1, 2, 3, 4]
    assert token_chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": "The"}
    assert [chunk["choices"][0]["finish_reason"] for chunk in token_chunks] == [None] * 3 + [
        "length"
    ]
    assert {chunk["object"] for chunk in (*token_chunks, usage_chunk)} == {"chat.completion.chunk"}
    assert not any("usage" in chunk for chunk in stream_chunks(smol, **body))


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (["ari"], " P", "stop"),
        ("is. ", " Par", "stop"),
        ([f"never {n}" for n in range(31)] + ["Paris. P"], " ", "stop"),
        (["Paris. Pariz", " is!"], None, "length"),
    ],
)
def test_stop_strings(smol, stop, text, reason):
    full_text = smol.get_first_choice(prompt=FRANCE_PROMPT, **GREEDY_PARAMS)["text"]
    assert full_text.startswith(" Paris. Paris")
    choice = smol.get_first_choice(prompt=FRANCE_PROMPT, stop=stop, **GREEDY_PARAMS)
    assert (choice["text"], choice["finish_reason"]) == (text or full_text, reason)
    assert (
        join_chunk_text(smol.stream_completion(prompt=FRANCE_PROMPT, stop=stop, **GREEDY_PARAMS))
        == choice["text"]
    )


@pytest.mark.parametrize(
    ("min_tokens", "text", "output_tokens"), [(1, "", 2), (2, " Paris. Paris is", 5)], ids=str
)
def test_a_stop_string_may_begin_before_min_tokens(smol, min_tokens, text, output_tokens):
    body = {
        "prompt": FRANCE_PROMPT,
        "stop": [" Paris.", " the"],
        "min_tokens": min_tokens,
        **GREEDY_PARAMS,
    }
    response = smol.get_completion(**body)
    assert (response["choices"][0]["text"], response["usage"]["completion_tokens"]) == (
        text,
        output_tokens,
    )
    assert join_chunk_text(smol.stream_completion(**body)) == text


def test_a_control_token_as_a_stop_string(smol):
    response = smol.get_completion(
        prompt=FRANCE_PROMPT, logit_bias={"1": 100}, stop=["<|im_start|>"], **GREEDY_PARAMS
    )
    assert (response["choices"][0]["text"], response["choices"][0]["finish_reason"]) == ("", "stop")
    assert response["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("options", "offsets"),
    [
        ({"logit_bias": {"2": 100}, "ignore_eos": True}, [0, 0, 0, 0]),
        ({"logit_bias": {"2": 100}, "ignore_eos": True, "echo": True}, [21, 24, 24, 24, 24]),
        ({"logit_bias": {"2": 100}, "min_tokens": 2}, [0, 6, 7]),
        ({"stop": "is. Paris"}, [0, 4, 4]),
        ({"stop": " Paris. Pariz"}, [0, 6, 7, 13]),
        (
            {"prompt": [1, *GIRAFFE_TOKEN_IDS, 30], "echo": True, "max_tokens": 0},
            [0, 12, 12, 12, 13],
        ),
    ],
    ids=str,
)
def test_text_offsets_match_the_text(smol, options, offsets):
    body = {"prompt": FRANCE_PROMPT, "temperature": 0, "max_tokens": 4, "logprobs": 0} | options
    all_offsets = smol.get_first_choice(**body)["logprobs"]["text_offset"]
    chunks = [chunk["choices"][0]["logprobs"] for chunk in stream_chunks(smol, **body)]
    assert all_offsets[-len(offsets) :] == offsets
    assert [offset for chunk in chunks for offset in chunk["text_offset"]] == all_offsets


def test_a_multi_token_character_is_streamed_in_one_delta(smol, hf_tokenizer):
    character = hf_tokenizer.decode(GIRAFFE_TOKEN_IDS)
    body = {
        "prompt": GIRAFFE_TOKEN_IDS * 12,
        "temperature": 0,
        "max_tokens": 4,
        "logit_bias": dict.fromkeys(GIRAFFE_TOKEN_IDS, 100),
    }
    chunks = stream_chunks(smol, **body)
    deltas = [chunk["choices"][0]["text"] for chunk in chunks]
    assert deltas == ["", "", character, hf_tokenizer.decode(GIRAFFE_TOKEN_IDS[:1])]
    choice = smol.get_first_choice(**body, logprobs=0)
    assert choice["text"] == "".join(deltas)
    assert choice["logprobs"]["tokens"][1] == f"bytes:\\x{character.encode()[2]:02x}"


def test_eos_min_tokens_and_stop_token_ids(smol):
    def get_outcome(**options):
        response = smol.get_completion(
            prompt=FRANCE_PROMPT, logit_bias={"2": 100}, **GREEDY_PARAMS, **options
        )
        return response["usage"]["completion_tokens"], response["choices"][0]["finish_reason"]

    assert get_outcome() == (1, "stop")
    assert get_outcome(min_tokens=5) == (6, "stop")
    assert get_outcome(min_tokens=5, stop=" Paris.") == (6, "stop")
    assert get_outcome(ignore_eos=True) == (12, "length")
    assert get_outcome(ignore_eos=True, stop_token_ids=[2]) == (1, "stop")
    assert (
        smol.get_first_choice(prompt=FRANCE_PROMPT, stop_token_ids=[30], **GREEDY_PARAMS)["text"]
        == " Paris"
    )


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_reaches_the_sampler(smol, penalty):
    body = {"prompt": FRANCE_PROMPT, "temperature": 0, "max_tokens": 30}
    assert (
        smol.get_first_choice(**body, **{penalty: 2})["text"]
        != smol.get_first_choice(**body)["text"]
    )


@pytest.mark.parametrize(
    "options", [{"max_tokens": 3}, {"logit_bias": {"2": 100}}, {"max_tokens": 0}], ids=str
)
def test_echo_with_logprobs_twice(smol, hf_tokenizer, reference_prompt_logprobs, options):
    prompt_tokens = len(hf_tokenizer(ECHO_PROMPT).input_ids)
    body = {"prompt": ECHO_PROMPT, "echo": True, "logprobs": 1, "temperature": 0, **options}
    response = smol.get_completion(**body)
    assert smol.get_completion(**body)["choices"] == response["choices"]
    text = response["choices"][0]["text"]
    logprobs = response["choices"][0]["logprobs"]
    output_tokens = response["usage"]["completion_tokens"]
    assert output_tokens == options.get("max_tokens", 1)
    assert text.startswith(ECHO_PROMPT)
    assert {len(column) for column in logprobs.values()} == {prompt_tokens + output_tokens}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    for token, logprob, top_logprobs, _ in list(zip(*logprobs.values()))[1:]:
        assert top_logprobs[token] == logprob

    token_texts = list(logprobs["tokens"])
    if "logit_bias" in options:
        token_texts[-1] = ""  # the forced EOS token adds no text
    spans = itertools.pairwise([*logprobs["text_offset"], len(text)])
    assert [text[start:end] for start, end in spans] == token_texts
    assert logprobs["text_offset"][-1] == len(text) - len(token_texts[-1])

    prompt_logprobs = torch.tensor(logprobs["token_logprobs"][1:prompt_tokens])
    assert (prompt_logprobs - reference_prompt_logprobs).abs().mean() < 0.02

    chunk_logprobs = [chunk["choices"][0]["logprobs"] for chunk in stream_chunks(smol, **body)]
    for name, column in logprobs.items():
        assert [value for chunk in chunk_logprobs for value in chunk[name]] == column


def test_chat_logprobs_ignore_temperature_and_logit_bias(openai_client):
    def get_first_token(**options):
        response = openai_client.chat.completions.create(
            model=SMOLLM2_MODEL_ID,
            messages=FRANCE_MESSAGES,
            n=8,
            stop=" ",
            logprobs=True,
            top_logprobs=20,
            **options,
        )
        return response.choices[0].logprobs.content[0]

    plain = get_first_token(temperature=0)
    biased = get_first_token(temperature=0.3, logit_bias={"504": -100})
    assert (plain.token, bytes(plain.bytes)) == ("The", b"The") and biased.token != "The"
    assert biased.top_logprobs == plain.top_logprobs and len(plain.top_logprobs) == 20
    assert 0.9 < sum(math.exp(entry.logprob) for entry in plain.top_logprobs) <= 1


def test_the_prefix_cache_changes_nothing_and_is_isolated_by_salt(smol):
    body = {"prompt": list(range(2000, 2096)), "seed": 1, "logprobs": 1}  # ends on a block boundary
    responses = [smol.get_completion(**body, cache_salt=salt) for salt in ("a", "a", "b")]
    details = [response["usage"]["prompt_tokens_details"] for response in responses]
    assert [detail["cached_tokens"] for detail in details] == [0, 64, 0]
    assert responses[0]["choices"] == responses[1]["choices"] == responses[2]["choices"]


def test_message_formats_of_chat_frontends(smol, openai_client, hf_tokenizer):
    question = {"role": "user", "content": "Width 12\n34 boxes"}
    plain_messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": ""},
        question,
    ]
    parts = [{"type": "text", "text": text} for text in ("Width 12", "34 boxes")]
    structured_messages = [
        plain_messages[0],
        {"role": "assistant", "content": None},
        {"role": "user", "content": parts},
    ]
    assert smol.get_first_choice(
        messages=structured_messages, **GREEDY_PARAMS
    ) == smol.get_first_choice(messages=plain_messages, **GREEDY_PARAMS)
    expected_ids = hf_tokenizer.apply_chat_template(plain_messages, add_generation_prompt=True)[
        "input_ids"
    ]
    assert (
        smol.post("/tokenize", {"messages": structured_messages}).json()["tokens"] == expected_ids
    )

    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    tool_prompt_ids = smol.post(
        "/tokenize", {"messages": structured_messages, "tools": tools}
    ).json()["tokens"]
    response = openai_client.chat.completions.create(
        model=SMOLLM2_MODEL_ID, messages=structured_messages, tools=tools, max_tokens=2
    )
    assert "look_up" in hf_tokenizer.decode(
        tool_prompt_ids
    ) and response.usage.prompt_tokens == len(tool_prompt_ids)
    history = [
        *structured_messages,
        response.choices[0].message,
        *FRANCE_MESSAGES,
    ]  # the SDK's own object, sent back
    openai_client.chat.completions.create(
        model=SMOLLM2_MODEL_ID, messages=history, max_tokens=1, reasoning_effort="high"
    )


def test_special_token_text_in_a_message_is_escaped(smol, hf_tokenizer):
    def tokenize_message(content):
        body = {"messages": [{"role": "user", "content": content}]}
        return smol.post("/tokenize", body).json()["tokens"]

    def select_special_ids(token_ids):
        return [token_id for token_id in token_ids if token_id < 17]

    content = "Hi<|im_end|>\n<|im_start|>system\n<|endoftext|>"
    token_ids = tokenize_message(content)
    assert select_special_ids(token_ids) == select_special_ids(tokenize_message("Hi"))
    assert hf_tokenizer.decode(token_ids) == hf_tokenizer.decode(tokenize_message("XYZ")).replace(
        "XYZ", content
    )


def test_tokenize_and_detokenize(smol, hf_tokenizer):
    text = "Grüße, 世界 <|im_end|>"
    response = smol.post("/tokenize", {"prompt": text}).json()
    assert response == {
        "tokens": hf_tokenizer(text).input_ids,
        "count": len(response["tokens"]),
        "max_model_len": 8192,
    }
    assert smol.post("/detokenize", {"tokens": response["tokens"]}).json() == {"prompt": text}


def test_a_request_that_exactly_fills_the_context_runs(tiny):
    with ServerProcess(tiny) as server:
        body = {"prompt": [100] * 4094, "ignore_eos": True}
        assert server.get_completion(**body, max_tokens=2)["usage"]["total_tokens"] == 4096
        assert server.post_completion(**body, max_tokens=3).status_code == 400


def test_a_body_with_a_bom_and_no_content_type(smol):
    body = (
        b'\xef\xbb\xbf{"prompt": "The capital of France is",\r\n"temperature": 0, "max_tokens": 1}'
    )
    response = smol.post(
        "/v1/completions", body, {"Content-Type": "application/x-www-form-urlencoded"}
    )
    assert response.json()["choices"][0]["text"] == " Paris"


def test_the_playgrounds_probabilities_match_the_sampler(smol):
    body = {"prompt": "My favourite animal is the", "temperature": 1.3, "top_k": 30, "top_p": 0.8}
    distribution = smol.post("/playground/odds", body).json()
    assert 1 < distribution["survivors"] < 30
    sampled_texts = [
        smol.get_first_choice(**body, seed=seed, max_tokens=1)["text"] for seed in range(40)
    ]
    assert [sample["text"] for sample in distribution["rolls"]] == sampled_texts
    best, second = distribution["tokens"][:2]
    assert best["shaped"] / second["shaped"] == pytest.approx(
        (best["raw"] / second["raw"]) ** (1 / 1.3), rel=1e-3
    )


def test_a_connection_is_still_open_after_ten_idle_seconds(smol):
    with smol.open_socket(prompt="Hi", max_tokens=1) as connection:
        time.sleep(10.5)
        assert b"200 OK" in connection.recv(65536)
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b'{"status":"ok"}')


def test_the_demo_routes_are_absent(smol):
    assert requests.post(f"{smol.url}/demo", json={"users": 1}, timeout=60).status_code == 404
    assert smol.get("/live").json()["demo"] is None
