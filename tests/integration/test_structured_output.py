"""Grammars, from a schema to the engine's tokens. `jsonschema` is the oracle."""

import asyncio
import json
import re
import threading

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchscope.api.http.errors import ApiError
from batchscope.api.tool_calling.grammar_builder import OutputGrammar
from batchscope.api.tool_calling.grammar_validation import GRAMMAR_VALIDATOR
from batchscope.api.tool_calling.output_spec import OutputSpec
from batchscope.structured_output import compiler, constraint
from support.engines import EngineHarness, make_decoder, make_random_token_ids
from support.grammars import (
    BYTE_VOCABULARY,
    EOS_TOKEN_ID,
    generate_random_outputs,
    make_json_schema_params,
)
from support.proposers import attach_proposers, count_draft_and_accepted_tokens, make_draft_model

NAMES = st.text('ab"é\\ <>', max_size=3)
CONSTANTS = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | NAMES | st.floats(-9, 9)


def make_schemas(json_type, **optional_keywords):
    """A strategy for schemas of `json_type`, with any subset of `optional_keywords`."""
    return st.fixed_dictionaries({"type": st.just(json_type)}, optional=optional_keywords)


@st.composite
def make_object_schemas(draw, value_schemas):
    properties = draw(st.dictionaries(NAMES, value_schemas, max_size=4))
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name in properties if draw(st.booleans())],
        "additionalProperties": draw(st.sampled_from([False, True, {"type": "integer"}])),
    }


LEAF_SCHEMAS = st.one_of(
    make_schemas("string", minLength=st.integers(0, 3), maxLength=st.integers(3, 9)),
    make_schemas("string", pattern=st.sampled_from(["^[a-c]{2,4}$", "^x\\d+$", "a.b"])),
    make_schemas("string", format=st.sampled_from(["uuid", "ipv4"])),
    make_schemas("integer", minimum=st.integers(-50, 0), exclusiveMaximum=st.integers(1, 500)),
    make_schemas("integer", multipleOf=st.integers(1, 7)),
    make_schemas("number", minimum=st.sampled_from([-2.5, 0]), maximum=st.sampled_from([0.25, 9])),
    st.sampled_from([{"type": ["boolean", "null"]}, {"$ref": "#/$defs/tree"}, {}]),
    st.lists(CONSTANTS, min_size=1, max_size=4).map(lambda values: {"enum": values}),
)
SCHEMAS = st.recursive(
    LEAF_SCHEMAS,
    lambda child_schemas: st.one_of(
        make_object_schemas(child_schemas),
        make_schemas(
            "array", items=child_schemas, minItems=st.integers(0, 2), maxItems=st.integers(2, 4)
        ),
        st.lists(child_schemas, min_size=1, max_size=3).map(lambda choices: {"anyOf": choices}),
    ),
    max_leaves=6,
)
TREE_SCHEMA = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
PERSON_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "tags": {"type": "array", "items": {"enum": ["abc", "abd"]}, "minItems": 3, "maxItems": 4},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}


def test_every_finished_output_is_valid_for_random_schemas():
    finished_outputs = []

    @settings(max_examples=120)
    @given(SCHEMAS)
    def validate_random_outputs(schema):
        schema = schema | {"$defs": {"tree": TREE_SCHEMA}}
        grammar = make_json_schema_params(schema)["grammar"]
        for text in generate_random_outputs(grammar, count=4, max_tokens=300):
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
            finished_outputs.append(text)

    validate_random_outputs()
    assert len(finished_outputs) > 400


def make_exponential_schema(level_count):
    """Intersects `level_count` unions, so that the compiler's work doubles with each."""
    unions = [
        {"anyOf": [{"required": [f"a{level}"]}, {"required": [f"b{level}"]}]}
        for level in range(level_count)
    ]
    return {"type": "object", "allOf": unions}


def make_ref_chain_schema(length):
    definitions = {
        f"d{index}": {"items": {"$ref": f"#/$defs/d{index + 1}"}} for index in range(length)
    }
    definitions[f"d{length}"] = {}
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def validate_schema(schema):
    grammar = OutputGrammar(OutputSpec(json_schema=schema))
    asyncio.run(GRAMMAR_VALIDATOR.validate_grammar(grammar))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"oneOf": [{"type": "integer"}, {"minimum": 1}]}, "oneOf.*Use anyOf"),
        ({"type": "string", "format": "isbn"}, "format: isbn"),
        ({"type": "string", "pattern": "(?=a)"}, "(?s)`pattern`.*look-around"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"enum": [2**60 + 1]}, "`enum`"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"description": "x" * 600_000}, "524288 bytes"),
        (make_exponential_schema(40), "allOf"),
        (make_ref_chain_schema(4000), "too deep"),
    ],
    ids=range(13),
)
def test_unenforceable_schema_is_rejected_with_its_cause(schema, cause):
    with pytest.raises(ApiError) as exception_info:
        validate_schema(schema)
    error = exception_info.value
    assert error.status_code == 400
    assert error.param == "response_format"
    assert re.search(cause, error.detail), error.detail
    # The validator still works. The title makes the schema differ from those validated before.
    validate_schema(make_ref_chain_schema(40) | {"title": cause})


@pytest.fixture(scope="module")
def decoder(tiny):
    return make_decoder(tiny, "cpu", max_sequences=6, block_count=64)


def submit_constrained(harness, sequence_id, schema=PERSON_SCHEMA, **sampling_options):
    defaults = {"max_tokens": 400, "seed": sequence_id, "temperature": 2}
    options = make_json_schema_params(schema) | defaults | sampling_options
    prompt = make_random_token_ids(20, seed=sequence_id)
    return harness.submit(sequence_id, prompt, vocabulary=BYTE_VOCABULARY, **options)


def assert_output_is_valid(harness, sequence_id):
    *token_ids, last_token_id = harness.get_token_ids(sequence_id)
    jsonschema.validate(json.loads(bytes(token_ids)), PERSON_SCHEMA)
    assert last_token_id == EOS_TOKEN_ID


@pytest.mark.parametrize(
    "sampling_options",
    [
        {"temperature": 0},
        {"temperature": 100, "top_k": 50, "top_p": 0.9, "min_p": 0.01},
        {"min_tokens": 400},
        {"logit_bias": {EOS_TOKEN_ID: 100, ord("x"): 100, ord("{"): -100, ord('"'): -100}},
        {"repetition_penalty": 100, "presence_penalty": 2, "frequency_penalty": 2},
    ],
    ids=["greedy", "filters", "min_tokens", "logit_bias", "penalties"],
)
def test_no_sampling_option_overrides_the_mask(decoder, sampling_options):
    harness = submit_constrained(EngineHarness(decoder), 0, **sampling_options).run_until_idle()
    assert_output_is_valid(harness, 0)


def test_min_tokens_delays_an_optional_eos(decoder):
    harness = EngineHarness(decoder)
    schema = {"type": "integer", "minimum": 1}
    submit_constrained(harness, 0, schema, min_tokens=5, logit_bias={EOS_TOKEN_ID: 100})
    assert len(harness.run_until_idle().get_token_ids(0)) == 6


CONSTRAINED_IDS = range(4)
UNCONSTRAINED_ID = 4


@pytest.fixture(scope="module")
def baseline_token_ids(decoder):
    """The output of each sequence when it runs alone, by sequence id."""
    token_ids = {}
    for sequence_id in CONSTRAINED_IDS:
        harness = submit_constrained(EngineHarness(decoder), sequence_id).run_until_idle()
        assert_output_is_valid(harness, sequence_id)
        token_ids[sequence_id] = harness.get_token_ids(sequence_id)
    harness = EngineHarness(decoder).submit(UNCONSTRAINED_ID, [1], max_tokens=60).run_until_idle()
    token_ids[UNCONSTRAINED_ID] = harness.get_token_ids(UNCONSTRAINED_ID)
    return token_ids


@pytest.mark.parametrize(
    "features",
    [["overlap"], ["preemption"], ["draft"], ["slow masks"], ["slow masks", "overlap"]],
    ids=", ".join,
)
def test_output_does_not_depend_on_scheduling(
    decoder, tiny, baseline_token_ids, monkeypatch, features
):
    block_count = 9 if "preemption" in features else None
    harness = EngineHarness(decoder, block_count=block_count, overlap="overlap" in features)
    if "draft" in features:
        attach_proposers(harness, make_draft_model(tiny))
    threshold_seconds = 0 if "slow masks" in features else 9
    monkeypatch.setattr(constraint, "SLOW_MASK_THRESHOLD_SECONDS", threshold_seconds)
    for sequence_id in CONSTRAINED_IDS:
        submit_constrained(harness, sequence_id)
    harness.submit(UNCONSTRAINED_ID, [1], max_tokens=60).run_until_idle()

    for sequence_id, expected_token_ids in baseline_token_ids.items():
        assert harness.get_token_ids(sequence_id) == expected_token_ids
    if "preemption" in features:
        assert any(map(harness.was_preempted, CONSTRAINED_IDS))
    if "draft" in features:
        draft_count, accepted_count = count_draft_and_accepted_tokens(harness)
        assert 0 < accepted_count < draft_count


@pytest.mark.parametrize(
    ("owner", "function_name", "tokens_before_blocking"),
    [
        pytest.param(compiler, "compile_grammar", 0, id="compilation"),
        pytest.param(constraint.GrammarConstraint, "compute_mask", 1, id="masks"),
    ],
)
def test_slow_grammar_blocks_no_other_sequence(
    decoder, monkeypatch, owner, function_name, tokens_before_blocking
):
    unblock_event = threading.Event()
    engine_thread = threading.current_thread()
    original_function = getattr(owner, function_name)

    def block_in_background_thread(*arguments):
        if threading.current_thread() is not engine_thread:
            assert unblock_event.wait(timeout=60)
        return original_function(*arguments)

    monkeypatch.setattr(owner, function_name, block_in_background_thread)
    monkeypatch.setattr(constraint, "SLOW_MASK_THRESHOLD_SECONDS", 0)
    harness = submit_constrained(EngineHarness(decoder), 0)
    while len(harness.get_token_ids(0)) < tokens_before_blocking:
        harness.engine.step()
    harness.submit(1, [1], max_tokens=30)
    for _ in range(30):
        harness.engine.step()
    unblock_event.set()

    assert len(harness.get_token_ids(0)) == tokens_before_blocking
    assert len(harness.get_token_ids(1)) == 30
    assert_output_is_valid(harness.run_until_idle(), 0)


def test_grammar_that_exceeds_a_parser_limit_during_decoding_fails_alone(decoder, monkeypatch):
    monkeypatch.setattr(compiler, "PARSER_LIMITS", compiler.LLParserLimits(max_lexer_states=200))
    harness = submit_constrained(EngineHarness(decoder), 0, {"type": "string", "minLength": 390})
    harness.submit(1, [1], max_tokens=300).run_until_idle()
    assert "could not be enforced" in harness.get_outputs(0)[-1].error
    assert harness.get_token_ids(0)
    assert len(harness.get_token_ids(1)) == 300


def test_exception_in_deferred_sampling_fails_only_its_own_request(decoder):
    baseline = submit_constrained(EngineHarness(decoder), 0).run_until_idle()
    harness = submit_constrained(EngineHarness(decoder, overlap=True), 0)
    for _ in range(3):
        harness.engine.step()
    # The grammar of sequence 0 defers the sampling of the step that this sequence joins.
    harness.submit(1, [7], logit_bias={10**9: 1.0}).run_until_idle()
    assert [output.finish_reason for output in harness.get_outputs(1)] == ["error"]
    assert harness.get_token_ids(0) == baseline.get_token_ids(0)
