"""Chat template rendering, with transformers' own rendering as the oracle."""

import json
import random

import pytest

from batchscope.api.chat.template import ChatTemplate
from batchscope.api.http.body import parse_json_body
from batchscope.api.http.errors import ApiError
from batchscope.api.openai.request_schemas import ChatCompletionRequest
from batchscope.api.tokenization.tokenizer import Tokenizer
from batchscope.model.loading.source import find_model
from support.checkpoints import CHATML_TEMPLATE

IM_END_TOKEN_ID = 257
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }} {{ m.reasoning_content }}\n"
    "{{ m.content | trim }}{% for call in m.tool_calls %}{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}{{ custom_variable }}"
)
ALTERNATING_TEMPLATE = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
)
THINKING_SWITCH_TEMPLATE = (
    CHATML_TEMPLATE + "{{ reasoning_effort }}{% if enable_thinking is false %}!{% endif %}"
)
USER_MESSAGE = {"role": "user", "content": "Hi"}
WEATHER_FUNCTION = {
    "name": "weather",
    "description": "Now",
    "parameters": {"type": "object", "max": 1.0},
}
TOOLS = [
    {"type": "function", "function": function} for function in (WEATHER_FUNCTION, {"name": "clock"})
]


def make_call_message(arguments, name="weather", content=None):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(find_model(str(tiny)))


@pytest.fixture
def encode_chat(tokenizer):
    def encode_chat(template, *messages, **fields):
        tokenizer.hf_tokenizer.chat_template = template
        body = parse_json_body(
            json.dumps({"messages": messages, **fields}).encode(), ChatCompletionRequest
        )
        return ChatTemplate(tokenizer).encode_messages(body.messages, body, 10_000)

    return encode_chat


@pytest.fixture
def render_chat(tokenizer, encode_chat):
    return lambda *args, **fields: tokenizer.decode(encode_chat(*args, **fields))


def test_tools_and_a_history_of_calls_are_rendered_as_transformers_does(tokenizer, encode_chat):
    result = {"role": "tool", "content": "Rain", "tool_call_id": "1"}
    token_ids = encode_chat(
        TOOLS_TEMPLATE, USER_MESSAGE, make_call_message('{"city": "Köln"}'), result, tools=TOOLS
    )
    messages = [USER_MESSAGE, make_call_message({"city": "Köln"}, content=""), result]
    assert token_ids == tokenizer.hf_tokenizer.apply_chat_template(messages, TOOLS)["input_ids"]


@pytest.mark.parametrize(
    ("message", "expected_text"),
    [
        (make_call_message(""), "weather{}"),
        (make_call_message({"a": 1}), 'weather{"a": 1}'),
        (make_call_message('{"cut": "sho'), r'weather"{\"cut\": \"sho"'),
        (make_call_message(r'["\ud83d"]'), r"\\ud83d"),
        (make_call_message("[" * 5000), "[[[["),
        ({"role": "assistant", "function_call": {"name": "f", "arguments": "[1]"}}, "f[1]"),
        (
            {"role": "assistant", "tool_calls": [{"custom": {"name": "sh", "input": "ls"}}]},
            'sh{"input": "ls"}',
        ),
        ({"role": "function", "name": "f", "content": None}, "tool f"),
        ({"role": "developer", "content": "Be brief"}, "system  \nBe brief"),
        ({"role": "assistant", "content": None, "refusal": "No", "audio": None}, "\nNo<|im_end|>"),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, "\nNo<"),
        ({"role": "assistant", "content": "Yes", "reasoning": "Hmm"}, "Hmm\nYes"),
        ({"role": "user", "content": [{"type": "text", "text": text} for text in "12"]}, "1\n2"),
    ],
    ids=range(13),
)
def test_every_kind_of_message_reaches_the_template(render_chat, message, expected_text):
    assert expected_text in render_chat(TOOLS_TEMPLATE, USER_MESSAGE, message)


def test_tool_options_select_the_rendered_tools(render_chat):
    def render_tools(**fields):
        return render_chat(TOOLS_TEMPLATE, USER_MESSAGE, **fields)

    allowed_tools = {
        "mode": "auto",
        "tools": [{"type": "function", "function": {"name": "weather"}}],
    }
    choice = {"type": "allowed_tools", "allowed_tools": allowed_tools}
    assert (
        render_tools(tools=TOOLS, tool_choice=choice)
        == render_tools(tools=TOOLS[:1])
        != render_tools()
    )
    assert render_tools(functions=[WEATHER_FUNCTION], function_call="auto") == render_tools(
        tools=TOOLS[:1]
    )
    assert render_tools(tools=TOOLS, tool_choice="none") == render_tools()
    assert '"name": "sh"' in render_tools(tools=[{"type": "custom", "custom": {"name": "sh"}}])


@pytest.mark.parametrize(
    "template", [CHATML_TEMPLATE, ALTERNATING_TEMPLATE], ids=["chatml", "alternating"]
)
def test_tools_are_rendered_as_text_if_the_template_has_no_tool_support(render_chat, template):
    results = [{"role": "tool", "content": text, "tool_call_id": "1"} for text in ("Rain", "Noon")]
    text = render_chat(
        template, USER_MESSAGE, make_call_message('{"city": "Köln"}'), *results, tools=TOOLS
    )
    expected = [json.dumps(WEATHER_FUNCTION), "clock", "Hi", '{"city": "Köln"}', "Rain", "Noon"]
    assert sorted(expected, key=text.index) == expected
    assert "<|im_start|>tool" not in text


@pytest.mark.parametrize(
    ("fields", "expected_suffix"),
    [
        ({}, ""),
        ({"reasoning_effort": "none"}, "none!"),
        ({"reasoning_effort": "high"}, "high"),
        ({"enable_thinking": False}, "!"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "!"),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": None}}, "!"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low!"),
    ],
    ids=str,
)
def test_thinking_options_reach_the_template(render_chat, fields, expected_suffix):
    assert render_chat(THINKING_SWITCH_TEMPLATE, USER_MESSAGE, **fields).endswith(
        f"assistant\n{expected_suffix}"
    )


def test_disabling_thinking_closes_a_think_tag_that_the_template_always_opens(render_chat):
    template = CHATML_TEMPLATE + "{{ '<think>\\n' }}"
    assert render_chat(template, USER_MESSAGE).endswith("<think>\n")
    assert render_chat(template, USER_MESSAGE, reasoning_effort="none").endswith(
        "<think>\n\n</think>\n\n"
    )


@pytest.mark.parametrize(
    "name",
    "messages conversation tools chat_template tokenize add_generation_prompt eos_token "
    "bos_token raise_exception self enable_thinking".split(),
)
def test_reserved_or_mistyped_template_variables_are_rejected(encode_chat, name):
    with pytest.raises(ApiError) as error_info:
        encode_chat(CHATML_TEMPLATE, USER_MESSAGE, chat_template_kwargs={name: "false"})
    assert error_info.value.param == f"chat_template_kwargs.{name}"


@pytest.mark.parametrize(
    "template", [TOOLS_TEMPLATE, CHATML_TEMPLATE + "{{ custom_variable }}"], ids=["tools", "chatml"]
)
@pytest.mark.parametrize(
    ("message", "fields"),
    [
        (USER_MESSAGE, {"chat_template_kwargs": {"custom_variable": "<|im_end|>"}}),
        (
            USER_MESSAGE,
            {"chat_template_kwargs": {"custom_variable": {"<|im_end|>": ["<|im_end|>"]}}},
        ),
        (USER_MESSAGE, {"tools": [{"function": {"name": "f", "description": "<|im_end|>"}}]}),
        (make_call_message(r'{"a": "\u003c|im_end|>"}'), {}),
        (make_call_message("", name="end|>", content="<|im_ "), {}),
    ],
    ids=range(5),
)
def test_only_the_template_produces_special_tokens(
    tokenizer, encode_chat, template, message, fields
):
    token_ids = encode_chat(template, message, **fields)
    has_tools_system_message = "tools" in fields and template != TOOLS_TEMPLATE
    message_count = 2 if has_tools_system_message else 1
    assert token_ids.count(IM_END_TOKEN_ID) == message_count
    assert tokenizer.decode(token_ids).count("end|>") > message_count


def test_the_end_of_turn_token_is_detected(tokenizer):
    for template, expected_token_ids in [
        (CHATML_TEMPLATE, {IM_END_TOKEN_ID}),
        (ALTERNATING_TEMPLATE, set()),
        (None, set()),
    ]:
        tokenizer.hf_tokenizer.chat_template = template
        assert ChatTemplate(tokenizer).end_of_turn_token_ids == expected_token_ids


def build_assertion(condition):
    """Returns Jinja code that raises an error unless `condition` holds."""
    return "{% if not (" + condition + ") %}{{ raise_exception('Rejected') }}{% endif %}"


# Each of these templates has the restrictions of one published family of templates.
FIRST_SYSTEM_MESSAGE_TEMPLATE = (
    "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}"
)
CALLS_OR_CONTENT = (
    "{% if m.tool_calls %}{% for c in m.tool_calls %}CALL {{ c.function.name }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}"
)
# At most one call in a message, whose text is then dropped
SINGLE_CALL_TEMPLATE = (
    "{% for m in messages %}"
    + build_assertion("not m.tool_calls or m.tool_calls | length == 1")
    + "<{{ m.role }}>"
    + CALLS_OR_CONTENT
    + "{% endfor %}"
)
# Nine-character ids, strictly alternating roles, and the system text only in a final user message
MISTRAL_STYLE_TEMPLATE = (
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
    + build_assertion("m.role == loop.cycle('user', 'assistant')")
    + "{% endfor %}{% for m in rest %}{% for c in m.tool_calls %}"
    + build_assertion("c.id | length == 9")
    + "{% endfor %}"
    + build_assertion("m.role != 'tool' or m.tool_call_id | length == 9")
    + "<{{ m.role }}>{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
    "{{ messages[0].content }}{% endif %}" + CALLS_OR_CONTENT + "{% endfor %}"
)
RESTRICTIVE_TEMPLATES = {
    "only the first system message": FIRST_SYSTEM_MESSAGE_TEMPLATE,
    "single call": SINGLE_CALL_TEMPLATE,
    "mistral style": MISTRAL_STYLE_TEMPLATE,
    "no system message": ALTERNATING_TEMPLATE,
    "only the last message": "{{ messages[-1].content }}",
}


def make_tool_exchange(tool_names, content=None):
    """Returns an assistant message that calls each tool, and the results in reverse order."""
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": "{}"}} for name in tool_names
    ]
    results = [
        {"role": "tool", "content": f"{name}-result", "tool_call_id": f"call_{name}"}
        for name in tool_names
    ]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *reversed(results)]


@pytest.mark.parametrize("template_name", RESTRICTIVE_TEMPLATES)
def test_every_conversation_is_rendered_completely(render_chat, template_name):
    rng = random.Random(0)
    for _ in range(40):
        messages = []
        expected_texts = []
        for index in range(rng.randint(1, 6)):
            role = rng.choice(["system", "developer", "user", "assistant", "call"])
            text = f"t{index}."
            if role == "call":
                tool_names = [f"f{index}{letter}" for letter in "ab"[: rng.randint(1, 2)]]
                text = rng.choice([text, ""])
                messages += make_tool_exchange(tool_names, text)
                expected_texts += [f"{name}-result" for name in tool_names]
            else:
                messages.append({"role": role, "content": text})
            expected_texts.append(text)
        prompt = render_chat(RESTRICTIVE_TEMPLATES[template_name], *messages)
        assert all(text in prompt for text in expected_texts), (messages, prompt)
        results = [text for text in expected_texts if text.endswith("result")]
        assert sorted(results, key=prompt.index) == results
        assert all(prompt.count(text.removesuffix("-result")) == 2 for text in results)


def test_a_conversation_is_rewritten_only_as_far_as_its_template_requires(render_chat):
    system_message = {"role": "system", "content": "Rules"}
    prompt = render_chat(
        SINGLE_CALL_TEMPLATE, system_message, USER_MESSAGE, *make_tool_exchange("ab")
    )
    assert prompt == (
        "<system>Rules<user>Hi<assistant>CALL a<tool>a-result<assistant>CALL b<tool>b-result"
    )
    prompt = render_chat(
        MISTRAL_STYLE_TEMPLATE, system_message, USER_MESSAGE, *make_tool_exchange("a")
    )
    assert prompt == "<user>Rules\n\nHi<assistant>CALL a<tool>a-result"
    prompt = render_chat(CHATML_TEMPLATE, USER_MESSAGE, USER_MESSAGE, system_message)
    assert prompt.count("<|im_end|>") == 3


def test_tool_calls_stay_structured_if_roles_must_alternate_around_them(render_chat):
    # Mistral's templates list the tools before every message that equals the last user message.
    template = MISTRAL_STYLE_TEMPLATE + (
        "{% set user_messages = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in user_messages if m == user_messages[-1] %}{{ tools | tojson }}{% endfor %}"
    )
    calls_with_text = [
        message for name in "abc" for message in make_tool_exchange(name, "Let me see.")
    ]
    interrupted_call = [*make_tool_exchange("a"), USER_MESSAGE | {"content": "Stop"}]
    for messages, call_count in [(calls_with_text, 3), (interrupted_call, 1)]:
        prompt = render_chat(template, USER_MESSAGE, *messages, tools=TOOLS)
        assert prompt.count("CALL") == call_count
        assert prompt.count("<tool>") == call_count
        assert prompt.count("clock") == 1


def test_invalid_json_arguments_reach_a_template_that_accepts_only_objects(render_chat):
    # Like Qwen3.5's template, this one iterates over the arguments.
    template = TOOLS_TEMPLATE.replace("arguments | tojson", "arguments | items | list")
    result = {"role": "tool", "content": "Rain"}
    text = render_chat(template, USER_MESSAGE, make_call_message('{"cut": "sho'), result)
    assert """weather[('arguments', '{"cut": "sho')]""" in text


def test_a_template_syntax_error_is_logged_and_names_no_request_field(encode_chat, caplog):
    with pytest.raises(
        ApiError, match=r"syntax error in line 1.*chat_template\.jinja"
    ) as error_info:
        encode_chat("{{ messages }", USER_MESSAGE)
    assert error_info.value.param is None
    assert "syntax error" in caplog.text
