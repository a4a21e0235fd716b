"""llguidance's tokenizer and matchers, with limits on the work that one grammar can cause."""

from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

SPECIAL_TOKEN_PREFIX = b"\xff"  # marks a token that no text matches
# These limits count operations, not time, so they do not depend on the machine's load.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,  # an object needs four for each optional property
    step_max_items=200_000,
    step_lexer_fuel=500_000,
    max_lexer_states=50_000,
    verbose_errors=False,
)


def make_tokenizer(vocabulary: list[bytes]) -> LLTokenizer:
    """Appends an extra token as llguidance's EOS, since each request has its own stop tokens."""
    token_bytes = [
        text or SPECIAL_TOKEN_PREFIX + b"<[%d]>" % token_id
        for token_id, text in enumerate([*vocabulary, b""])
    ]
    tokenizer = SimpleNamespace(tokens=token_bytes, eos_token_id=len(vocabulary), bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(tokenizer))


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Never raises: the matcher reports an invalid grammar through `is_error`."""
    # Forcing allows only the canonical tokenization of fixed text, which needs a real tokenizer.
    grammar += '\n%llguidance {"no_forcing": true}'
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()  # warms the lexer's cache, which copies of the matcher inherit
    return matcher
