"""Escapes special-token strings in client input, so that they are later tokenized as plain text."""

import re
from collections.abc import Iterable
from typing import Any

NEVER_MATCHING_PATTERN = "(?!)"


class SpecialTokenEscaper:
    def __init__(self, token_strings: Iterable[str]) -> None:
        # Longest first, so that the pattern matches a token rather than a token that prefixes it
        tokens = sorted(token_strings, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, tokens)) or NEVER_MATCHING_PATTERN)
        self.token_prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        first_characters = {re.escape(token[0]) for token in tokens}
        self.first_character_pattern = re.compile(
            "|".join(first_characters) or NEVER_MATCHING_PATTERN
        )
        self.max_token_length = max(map(len, tokens), default=0)

    def escape_tokens(self, value: Any, escape_prefix: str) -> Any:
        """Copies the JSON `value`, with `escape_as_hex` applied to each token in its strings."""
        if isinstance(value, dict):
            return {
                self.escape_tokens(key, escape_prefix): self.escape_tokens(item, escape_prefix)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.escape_tokens(item, escape_prefix) for item in value]
        if isinstance(value, str):
            return self._escape_text(value, escape_prefix)
        return value

    def _escape_text(self, text: str, escape_prefix: str) -> str:
        text = self.pattern.sub(lambda match: escape_as_hex(match[0], escape_prefix), text)
        # A trailing prefix of a token is escaped too, because the template may concatenate this
        # text with another one that completes the token.
        end = len(text.rstrip())
        search_start = max(0, end - self.max_token_length)
        for match in self.first_character_pattern.finditer(text, search_start, end):
            suffix = text[match.start() : end]
            if suffix in self.token_prefixes:
                return text[: match.start()] + escape_as_hex(suffix, escape_prefix) + text[end:]
        return text


def escape_as_hex(text: str, prefix: str) -> str:
    return f"{prefix}{text.encode().hex()};"


def unescape_hex(text: str, prefix: str) -> str:
    """Reverses every `escape_as_hex` with this `prefix` in `text`."""
    return re.sub(f"{prefix}([0-9a-f]+);", lambda match: bytes.fromhex(match[1]).decode(), text)
