"""Building requests from synthetic prompts and from JSON Lines prompt files."""

import json

import pytest

from batchscope_client import ClientError
from batchscope_loadtest.workloads.prompts import read_prompts
from support.sweeps import make_workload


def load_workload(tmp_path, record, **options):
    """Return the workload for a prompt file that contains only `record`."""
    path = tmp_path / "prompts.jsonl"
    path.write_text(json.dumps(record))
    return make_workload(prompts_path=path, **options)


@pytest.mark.parametrize(("prefix_fraction", "prefix_tokens"), [(0, 0), (0.25, 25)])
def test_prompts_share_only_the_requested_prefix(prefix_fraction, prefix_tokens):
    workload = make_workload(
        prompt_tokens="100",
        output_tokens="5-9",
        prefix_fraction=prefix_fraction,
        extra_body='{"top_k": null, "n": 1}',
    )
    first = workload.generate_request()
    second = workload.generate_request()
    after_prefix = slice(prefix_tokens, prefix_tokens + 3)
    assert first["prompt"][:prefix_tokens] == second["prompt"][:prefix_tokens]
    assert first["prompt"][after_prefix] != second["prompt"][after_prefix]
    assert len(first["prompt"]) == 100
    assert 5 <= first["max_tokens"] <= 9
    assert "top_k" not in first


def test_a_prompt_file_with_a_bom_crlf_and_capitalized_keys(tmp_path):
    lines = [
        '\ufeff{"Prompt": "a\u2028b", "id": 1}',
        "  ",
        '"c"',
        '{"messages": [{"Role": "User", "content": "d"}], "max_tokens": "3"}',
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_bytes("\r\n".join(lines).encode())
    workload = make_workload(prompts_path=path, output_tokens="7")
    first, second, third, first_repeated = (workload.generate_request() for _ in range(4))
    assert (first["prompt"], second["prompt"]) == ("a\u2028b", "c")
    assert (third["max_tokens"], first_repeated["max_tokens"]) == (3, 7)
    assert third["messages"] == [{"role": "user", "content": "d"}]
    assert first["cache_salt"] == third["cache_salt"] != first_repeated["cache_salt"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "max_tokens": 8.0},
        {"prompt": "a", "output_tokens": 8, "max_tokens": None},
        {"prompt": [1, 2], "Output_Len": "8"},
        {"prompt": "a", "max_completion_tokens": 8, "max_tokens": 8},
        {"body": {"prompt": "a", "max_tokens": 8}},
    ],
)
def test_every_alias_of_the_output_length_is_accepted(tmp_path, record):
    workload = load_workload(tmp_path, record)
    assert json.dumps(workload.generate_request()["max_tokens"]) == "8" and not workload.warnings
    assert str(workload) == "1 own prompt + 8 output tokens"


def test_a_conversation_and_its_options_are_sent_unchanged(tmp_path):
    call = {"name": "f", "arguments": '{"Key": 1}'}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}], "name": "me"},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": ""},
        {"role": "assistant", "content": None, "function_call": call, "refusal": "no"},
        {"role": "function", "name": "f", "content": None},
    ]
    record = {"messages": messages, "temperature": 0, "tools": [{"type": "function"}], "stop": "x"}
    assert load_workload(tmp_path, record).generate_request().items() >= record.items()


def test_no_field_or_option_is_silently_ignored(tmp_path):
    record = {"prompt": "a", "max_tokens": 3, "id": 1, "top_p": 1, "output_toks": 2}
    workload = load_workload(tmp_path, record, output_tokens="9", extra_body='{"top_p": 0.5}')
    unsent_warning, overridden_warning, unused_warning = workload.warnings
    assert '"id", "output_toks"' in unsent_warning
    assert "id" not in workload.generate_request()
    assert '"top_p"' in overridden_warning
    assert "--output-tokens is not used" in unused_warning
    with pytest.raises(ClientError, match="--prompt-tokens shapes synthetic prompts"):
        load_workload(tmp_path, record, prompt_tokens="128")
    with pytest.raises(ClientError, match="--prefix-share shapes synthetic prompts"):
        load_workload(tmp_path, record, prefix_fraction=0.5)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not one JSON value"),
        ("prompt,output_tokens", "not CSV"),
        ("5", "got `int`"),
        ('{"input_length": 4, "hash_ids": []}', 'but has "input_length", "hash_ids"'),
        ('{"prompt": ""}', "length >= 1"),
        ('{"messages": [1]}', "Expected `object`"),
        ('{"messages": [{"role": "user", "text": "a"}]}', 'needs "content"'),
        ('{"prompt": "a", "max_tokens": 0}', "max_tokens is 0"),
        ('{"prompt": "a", "output_tokens": 8.5}', "output_tokens is 8.5"),
        ('{"prompt": "a", "max_tokens": 1, "output_tokens": 2}', "different lengths"),
    ],
)
def test_the_error_gives_the_number_of_an_invalid_line(tmp_path, line, cause):
    path = tmp_path / "prompts.jsonl"
    path.write_text(f'"fine"\n\n{line}\n')
    with pytest.raises(ClientError, match=f"line 3: .*{cause}"):
        read_prompts(path)
