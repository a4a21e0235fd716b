"""The limits on a grammar's whitespace and on its lexer's states."""

import pytest

from batchscope.structured_output import compiler
from support.grammars import (
    BYTE_VOCABULARY,
    EXTENDED_VOCABULARY,
    generate_random_outputs,
    make_json_schema_params,
)


@pytest.mark.parametrize(
    "whitespace",
    [b" " * 99, b"\n" * 99, b"\n" + b"\t" * 99, b" \n" * 99],
    ids=["spaces", "newlines", "indentation", "mixed"],
)
def test_whitespace_is_bounded_whatever_the_schema_allows(whitespace):
    schema = {"type": "array", "x-guidance": {"whitespace_pattern": " +"}}
    grammar = make_json_schema_params(schema)["grammar"]
    tokenizer = compiler.make_tokenizer(BYTE_VOCABULARY)
    for prefix in (b"", b"[", b"[1,", b"[]"):
        matcher = compiler.compile_grammar(tokenizer, grammar)
        consumed_count = matcher.try_consume_tokens(list(prefix + whitespace))
        assert len(prefix) <= consumed_count <= len(prefix) + 33


def test_matcher_is_replaced_when_its_lexer_cache_is_full(monkeypatch):
    schema = {"type": "string", "minLength": 100, "maxLength": 100}
    grammar = make_json_schema_params(schema)["grammar"]
    [expected_text] = generate_random_outputs(grammar, count=1)
    monkeypatch.setattr(compiler, "PARSER_LIMITS", compiler.LLParserLimits(max_lexer_states=500))
    assert list(generate_random_outputs(grammar, count=1)) == [expected_text]

    # A single matcher exceeds the limit on the same text.
    matcher = compiler.compile_grammar(compiler.make_tokenizer(EXTENDED_VOCABULARY), grammar)
    for token_id in expected_text.encode():
        matcher.compute_bitmask()
        matcher.consume_token(token_id)
    assert "too many states" in matcher.get_error()
