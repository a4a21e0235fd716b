"""ShareGPT, CSV and OpenAI batch files as prompts."""

import json

import pytest

from batchscope_client import ClientError
from batchscope_loadtest.locust.options import read_load_config
from batchscope_loadtest.workloads.prompts import is_request_field
from support.sweeps import make_workload

PROMPTS_AND_LENGTHS = [("Name a café; any, really", 3), ('Say "hi"\ntwice', 1200)]
CSV = 'prompt,output_tokens\n"Name a café; any, really",3\n"Say ""hi""\ntwice",1200\n'
TEXT_BODIES = [{"prompt": text, "max_tokens": length} for text, length in PROMPTS_AND_LENGTHS]
CHAT_BODIES = [
    {"messages": [{"role": "user", "content": text}], "max_tokens": length}
    for text, length in PROMPTS_AND_LENGTHS
]


def make_conversation(*turns, **fields):
    return {"conversations": [{"from": role, "value": text} for role, text in turns], **fields}


def format_json_lines(records):
    return "\n".join(map(json.dumps, records))


SHAREGPT = [
    make_conversation(("human", text), ("gpt", "word" * length), ("human", "More"))
    for text, length in PROMPTS_AND_LENGTHS
]
BATCH = [{"custom_id": "a", "method": "POST", "url": "/", "body": body} for body in CHAT_BODIES]
# Name: (file content, expected request bodies)
FORMAT_CASES = {
    "CSV": (CSV, TEXT_BODIES),
    "from Excel": ("\ufeffMy prompts,\n\n" + CSV.replace("\n", "\r\n") + ",\r\n", TEXT_BODIES),
    "UTF-16, tabs": (CSV.replace('",', '"\t').replace("t,o", "t\tO").encode("utf-16"), TEXT_BODIES),
    "semicolons": (
        CSV.replace('",', '";').replace("t,output_", "t;Max ").replace("12", "1.2"),
        TEXT_BODIES,
    ),
    "pasted": (f"```csv\n{CSV}```\n", TEXT_BODIES),
    "one column": ("Prompt\nOne, two\n", [{"prompt": "One, two"}]),
    "options": (
        'prompt;temperature;stop;ignore_eos;seed\n12;0,5;"[""a""]";FALSE;',
        [{"prompt": "12", "temperature": 0.5, "stop": ["a"], "ignore_eos": False}],
    ),
    "an array": (json.dumps(TEXT_BODIES, indent=2), TEXT_BODIES),
    "ShareGPT": (json.dumps(SHAREGPT, indent=2), CHAT_BODIES),
    "ShareGPT lines": (
        format_json_lines(SHAREGPT).replace("human", "User").encode("utf-16"),
        CHAT_BODIES,
    ),
    "batch": (format_json_lines(BATCH), CHAT_BODIES),
    "strings that look like CSV": ('"prompt"\n"a,b"', [{"prompt": "prompt"}, {"prompt": "a,b"}]),
    "JSON that looks like CSV": ('{"prompt": "a,prompt,b"}', [{"prompt": "a,prompt,b"}]),
}


def load_workload(tmp_path, content, output_tokens=None):
    path = tmp_path / "prompts"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return make_workload(prompts_path=path, output_tokens=output_tokens)


@pytest.mark.parametrize(("content", "expected"), FORMAT_CASES.values(), ids=FORMAT_CASES)
def test_every_format_yields_the_expected_requests(tmp_path, content, expected):
    bodies = [
        {name: value for name, value in prompt.items() if is_request_field(name)}
        for prompt in load_workload(tmp_path, content).custom_prompts
    ]
    assert bodies == expected


def test_the_published_sharegpt_format(tmp_path):
    """The data set splits long conversations, so some start with a response, or are empty."""
    conversations = [
        make_conversation(),
        make_conversation(("gpt", "a")),
        make_conversation(("gpt", "a"), ("human", "b"), ("gpt", "c" * 30), system="s", tools=""),
    ]
    content = json.dumps(conversations)
    workload = load_workload(tmp_path, content)
    request = workload.generate_request()
    messages = [(message["role"], message["content"]) for message in request["messages"]]
    assert messages == [("system", "s"), ("user", "b")]
    assert request["max_tokens"] == 8 and "tools" not in request
    assert "left out (2)" in workload.warnings[0]
    assert "4 bytes a token" in workload.warnings[2]
    assert load_workload(tmp_path, content, output_tokens="5").generate_request()["max_tokens"] == 5

    locust_options = {
        "prompt_tokens": "128",
        "output_tokens": "128",
        "prefix_share": 0,
        "prompts": str(tmp_path / "prompts"),
        "extra_body": "{}",
        "prompt_form": "ids",
        "think_seconds": 0,
        "poisson_rate": 0,
    }
    assert read_load_config(locust_options).workload.custom_prompts == workload.custom_prompts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV + "a,many", "line 5: output_tokens is 'many'"),
        (CSV + "a, b,3", "line 5: 3 cells under a header of 2. Put quotes"),
        (CSV + '"a,3\nb,4', "line 5: unexpected end of data"),
        (CSV + ",3", 'line 5: needs either "prompt"'),
        (CSV + "Total,1203", "line 5: this is a row of totals"),
        ("prompt;max_tokens\na;1.000", "line 2: .* can be read in two ways"),
        ("prompt,Prompt\na,b", "line 1: two columns"),
        (CSV.encode("cp1252"), "not UTF-8"),
        ("Hello\nThere", "neither JSON nor a known header"),
        (json.dumps([*SHAREGPT, make_conversation(("human", None))]), "item 3: a turn needs text"),
        (
            format_json_lines([*SHAREGPT, make_conversation(("humna", "a"))]),
            "line 3: a turn is from 'humna'",
        ),
        ('[\n"a",\n]', "line 2: not one JSON array .*trailing comma"),
        (
            format_json_lines([*BATCH, {"body": {"input": "a"}}]),
            'line 3: needs either .* but has "input"',
        ),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_the_error_locates_an_invalid_row(tmp_path, content, cause):
    with pytest.raises(ClientError, match=cause):
        load_workload(tmp_path, content)
