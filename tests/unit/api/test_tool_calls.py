"""Detecting, constraining and parsing each model family's tool calls and reasoning."""

import json
import random

import jsonschema
import pytest

from batchscope.api.chat.template import ChatTemplate
from batchscope.api.http.body import parse_json_body
from batchscope.api.openai.request_schemas import ChatCompletionRequest
from batchscope.api.tokenization.tokenizer import Tokenizer
from batchscope.api.tool_calling.call_formats import (
    HERMES_FORMAT,
    LLAMA_FORMAT,
    MISTRAL_FORMAT,
    MISTRAL_LIST_FORMAT,
    QWEN_XML_FORMAT,
)
from batchscope.api.tool_calling.grammar_builder import OutputGrammar
from batchscope.api.tool_calling.output_parser import OutputParser
from batchscope.api.tool_calling.output_spec import OutputSpec, build_chat_output_spec
from batchscope.model.loading.source import find_model
from batchscope.structured_output.compiler import compile_grammar, make_tokenizer
from support.checkpoints import CHATML_TEMPLATE, make_byte_tokenizer, save_checkpoint
from support.grammars import BYTE_VOCABULARY, MULTI_BYTE_TOKENS, generate_random_outputs

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["C", "12"]},
        "code": {"type": "string", "maxLength": 3},
        "hours": {"$ref": "#/$defs/hours"},
        "metric": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "sky": {"anyOf": [{"$ref": "#/$defs/sky"}, {"type": "null"}]},
        "height": {"type": ["integer", "null"]},
        "place": {"type": ["integer", "string"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "hours": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
        "sky": {"type": "string", "enum": ["clear", "grey"]},
    },
}
EITHER_SCHEMA = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "maxProperties": 1}
SCHEMAS = {"weather": WEATHER_SCHEMA, "either": EITHER_SCHEMA, "clock": None}
TOOLS = {name: {"name": name, "parameters": schema} for name, schema in SCHEMAS.items()}
ARGUMENTS = {"city": "Köln", "days": 2, "unit": "12", "hours": ["9"], "metric": True}
ARGUMENTS |= {"note": "Soon", "sky": "grey", "height": None}
JSON_ARGUMENTS = "{{ c.arguments | tojson }}"
# How each family's chat template renders a tool call `c`
CALL_TEMPLATES = {
    HERMES_FORMAT: '<tool_call>\n{"name": "{{ c.name }}", "arguments": '
    + JSON_ARGUMENTS
    + "}\n</tool_call>",
    # Scalars bypass `tojson`, so they are rendered in Python's spelling: True, None.
    QWEN_XML_FORMAT: (
        "<tool_call>\n<function={{ c.name }}>\n{% for key, value in c.arguments.items() %}"
        "<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string "
        "else value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    LLAMA_FORMAT: '{"name": "{{ c.name }}", "parameters": ' + JSON_ARGUMENTS + "}",
    MISTRAL_LIST_FORMAT: '[TOOL_CALLS] [{"name": "{{ c.name }}", "arguments": '
    + JSON_ARGUMENTS
    + ', "id": "123456789"}]',
    MISTRAL_FORMAT: "[TOOL_CALLS]{{ c.name }}[ARGS]" + JSON_ARGUMENTS,
}
parametrize_formats = pytest.mark.parametrize(
    "call_format", CALL_TEMPLATES, ids=["hermes", "qwen3.5", "llama", "mistral list", "mistral"]
)


def parse_output(output_spec, *chunks, finish_reason="stop"):
    """Returns the reasoning, the content, and the tool calls as (name, arguments) pairs."""
    parser = OutputParser(output_spec)
    outputs = [parser.parse_delta(chunk, finish_reason=None) for chunk in chunks[:-1]]
    outputs.append(parser.parse_delta(chunks[-1], finish_reason))
    reasoning = "".join(output.reasoning for output in outputs)
    content = "".join(output.content for output in outputs)
    calls = [
        (call.name, json.loads(call.arguments)) for output in outputs for call in output.tool_calls
    ]
    return reasoning, content, calls


def parse_in_chunks(output_spec, text, finish_reason="stop"):
    """Like `parse_output`, but asserts that random and one-character chunks parse identically."""
    expected = parse_output(output_spec, text, finish_reason=finish_reason)
    boundaries = sorted(random.Random(text).choices(range(len(text) + 1), k=6))
    chunks = [text[start:end] for start, end in zip([0, *boundaries], [*boundaries, None])]
    assert parse_output(output_spec, *chunks, finish_reason=finish_reason) == expected, text
    assert parse_output(output_spec, *text, "", finish_reason=finish_reason) == expected, text
    return expected


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    hf_tokenizer = make_byte_tokenizer()
    hf_tokenizer.add_tokens(["<tool_response>", "<think>"])  # not special tokens, as in Qwen
    directory = save_checkpoint(
        tmp_path_factory.mktemp("tags"), tokenizer=hf_tokenizer, vocab_size=260
    )
    return Tokenizer(find_model(str(directory)))


def render_call(tokenizer, call_format, tool_name="weather"):
    call = {"name": tool_name, "arguments": ARGUMENTS}
    return tokenizer.hf_tokenizer.apply_chat_template(
        [{}], chat_template=CALL_TEMPLATES[call_format], tokenize=False, c=call
    )


@parametrize_formats
def test_the_format_is_detected_and_rendered_calls_are_parsed(tokenizer, call_format):
    tokenizer.hf_tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{% set c = call.function %}" + CALL_TEMPLATES[call_format] + "{% endfor %}{% endfor %}"
    )
    assert ChatTemplate(tokenizer).tool_call_format == call_format
    output_spec = OutputSpec(reasoning_mode="optional", tools=TOOLS, tool_call_format=call_format)
    text = render_call(tokenizer, call_format)
    call = ("weather", ARGUMENTS)
    assert parse_in_chunks(output_spec, f"<think>\nHm\n</think>\n\n{text}") == ("Hm", "", [call])
    truncated_output = parse_in_chunks(
        output_spec, f"<think>Hm</think>{text}\n", finish_reason="length"
    )
    assert truncated_output == ("Hm", "", [call])
    if call_format != LLAMA_FORMAT:
        assert parse_in_chunks(output_spec, f"Wait.\n{text}") == ("", "Wait.", [call])
        assert parse_in_chunks(output_spec, f"<think>{text}")[2] == [call]
    if call_format.end_tag or call_format == MISTRAL_FORMAT:
        assert parse_in_chunks(output_spec, f"{text}\n{text}")[1:] == ("", [call, call])


@parametrize_formats
def test_the_grammar_accepts_a_call_as_the_template_renders_it(tokenizer, call_format):
    output_spec = OutputSpec(tools=TOOLS, is_tool_call_required=True, tool_call_format=call_format)
    text = render_call(tokenizer, call_format)
    matcher = compile_grammar(make_tokenizer(BYTE_VOCABULARY), OutputGrammar(output_spec).text)
    accepted_byte_count = matcher.try_consume_tokens(list(text.encode()))
    assert text.encode()[:accepted_byte_count].decode() == text
    assert matcher.is_accepting()
    assert parse_in_chunks(output_spec, text) == ("", "", [("weather", ARGUMENTS)])


@parametrize_formats
def test_an_invalid_call_is_returned_as_content(tokenizer, call_format):
    output_spec = OutputSpec(tools=TOOLS, tool_call_format=call_format)
    unknown_call = render_call(tokenizer, call_format, tool_name="unknown")
    truncated_call = render_call(tokenizer, call_format)[:40]
    deeply_nested_call = call_format.start_tag + '{"name": "clock", "arguments": ' + "[" * 3000
    for text in (unknown_call, truncated_call, call_format.start_tag, deeply_nested_call):
        assert parse_in_chunks(output_spec, text) == ("", text, [])


@parametrize_formats
def test_parsing_is_independent_of_chunk_boundaries(tokenizer, call_format):
    rng = random.Random(0)
    call_text = render_call(tokenizer, call_format)
    fragments = [*MULTI_BYTE_TOKENS, call_text, call_text[:30], " " * 9, "<", "Hi"]
    for _ in range(60):
        reasoning_mode = rng.choice(["never", "optional", "open"])
        text = "".join(rng.choices(fragments, k=6))
        output_spec = OutputSpec(
            reasoning_mode=reasoning_mode, tools=TOOLS, tool_call_format=call_format
        )
        reasoning, content, calls = parse_in_chunks(output_spec, text)
        if reasoning_mode == "never" and not calls:
            assert (reasoning, content) == ("", text)


@parametrize_formats
@pytest.mark.parametrize("reasoning_mode", ["never", "optional", "open"])
def test_random_outputs_of_a_grammar_parse_as_valid_calls(call_format, reasoning_mode):
    strict_tools = {name: tool | {"strict": True} for name, tool in TOOLS.items()}
    weather_tools = {"weather": TOOLS["weather"]}
    answer_schema = {"type": "array", "items": {"type": "string"}}
    for fields in (
        {"tools": TOOLS, "is_tool_call_required": True},
        {"tools": weather_tools, "is_tool_call_required": True, "is_single_tool_call": True},
        {"tools": strict_tools},
        {"tools": strict_tools, "json_schema": answer_schema},
        {"tools": TOOLS, "is_single_tool_call": True},
    ):
        output_spec = OutputSpec(
            reasoning_mode=reasoning_mode, tool_call_format=call_format, **fields
        )
        texts = list(generate_random_outputs(OutputGrammar(output_spec).text, count=6))
        assert texts
        for text in texts:
            _, content, calls = parse_output(output_spec, text)
            for tool_name, arguments in calls:
                jsonschema.validate(arguments, output_spec.get_parameter_schema(tool_name))
            if output_spec.is_tool_call_required:
                assert calls and not content, text
            if output_spec.is_single_tool_call:
                assert len(calls) <= 1, text
            if output_spec.json_schema and not calls:
                jsonschema.validate(json.loads(content), answer_schema)
            elif output_spec.allows_free_text and not call_format.is_start_tag_optional:
                assert call_format.start_tag not in content, text


@pytest.mark.parametrize(
    ("reasoning_mode", "text", "expected"),
    [
        ("open", "Hm\n</think>\n\nYes", ("Hm", "Yes")),
        ("open", "Cut off", ("Cut off", "")),
        ("optional", "<think>\n\n</think>\n\nYes", ("", "Yes")),
        ("optional", "Write <think>so</think>", ("", "Write <think>so</think>")),
        ("optional", " <thin", ("", " <thin")),
    ],
)
def test_reasoning_is_parsed_only_at_the_start(reasoning_mode, text, expected):
    assert parse_in_chunks(OutputSpec(reasoning_mode=reasoning_mode), text)[:2] == expected


def test_the_grammar_excludes_reasoning_if_thinking_is_disabled(tokenizer):
    """Qwen3-Coder has <think> in its vocabulary, but its template ignores `enable_thinking`."""
    tokenizer.hf_tokenizer.chat_template = CHATML_TEMPLATE
    fields = {"messages": [{"role": "user"}], "response_format": {"type": "json_object"}}
    for reasoning_effort, allows_reasoning in [("low", True), ("none", False)]:
        body = ChatCompletionRequest.model_validate(fields | {"reasoning_effort": reasoning_effort})
        prompt = ChatTemplate(tokenizer).render_prompt(body.messages, body, max_tokens=100)
        output_spec = build_chat_output_spec(body, prompt.reasoning_mode, HERMES_FORMAT)
        matcher = compile_grammar(make_tokenizer(BYTE_VOCABULARY), OutputGrammar(output_spec).text)
        assert bool(matcher.try_consume_tokens(list(b"<think>"))) == allows_reasoning


@pytest.mark.parametrize("token", ["<tool_response>", "<|im_end|>"])
@pytest.mark.parametrize(
    "template", [CHATML_TEMPLATE, CHATML_TEMPLATE + "{{ [tools, messages] | tojson }}"]
)
def test_tool_data_cannot_inject_a_tag_or_a_special_token(tokenizer, template, token):
    def encode_tool_exchange(text):
        tools = [{"function": {"name": "f", "description": text, "parameters": {text: text}}}]
        call = {"function": {"name": "f", "arguments": json.dumps({"a": text})}}
        messages = [
            {"role": "user", "content": "<think>"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        body = parse_json_body(
            json.dumps({"messages": messages, "tools": tools}).encode(), ChatCompletionRequest
        )
        return ChatTemplate(tokenizer).encode_messages(body.messages, body, max_tokens=10_000)

    def select_added_tokens(token_ids):
        return [token_id for token_id in token_ids if token_id > 255]

    tokenizer.hf_tokenizer.chat_template = template
    injected_token_ids = encode_tool_exchange(token)
    plain_token_ids = encode_tool_exchange("PLAIN")
    assert select_added_tokens(injected_token_ids) == select_added_tokens(plain_token_ids)
    expected_text = tokenizer.decode(plain_token_ids).replace("PLAIN", token)
    assert tokenizer.decode(injected_token_ids) == expected_text
    # A user message may still use a tag.
    assert tokenizer.backend_tokenizer.token_to_id("<think>") in injected_token_ids
