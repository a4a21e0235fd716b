"""Incremental detokenization and stop-string matching for generated tokens."""

import bisect
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from batchscope.api.tokenization.tokenizer import Tokenizer

# Pending tokens are decoded again with each new token, so a run of invalid UTF-8 must be bounded.
MAX_PENDING_TOKENS = 64


class IncrementalDetokenizer:
    """Decodes one token at a time, and buffers tokens until they form complete characters.

    With `is_continuation`, the output continues a prompt's text, so its leading space is kept.
    """

    def __init__(self, tokenizer: Tokenizer, is_continuation: bool) -> None:
        self.tokenizer = tokenizer
        prefix_token_ids = tokenizer.decode_prefix_token_ids if is_continuation else []
        self.decode_stream = DecodeStream(prefix_token_ids)
        self.pending_token_ids: list[int] = []
        self.text_length = 0  # the number of characters returned so far
        self.last_token_offset = 0  # the character offset at which the latest token begins

    def decode_token(self, token_id: int) -> str:
        """Returns the text that `token_id` completes, which is empty within a character."""
        had_pending_tokens = bool(self.pending_token_ids)
        self.last_token_offset = self.text_length
        text = self._step_decode_stream(token_id)
        if had_pending_tokens:
            token_text, _ = self.tokenizer.get_token_text_and_bytes(token_id)
            if text.endswith(token_text):
                # The pending tokens were invalid UTF-8, so this token begins after their text.
                self.last_token_offset = self.text_length - len(token_text)
        return text

    def flush(self) -> str:
        """Returns the text of the pending tokens, with U+FFFD for an incomplete character."""
        token_ids = self.pending_token_ids
        self.pending_token_ids = []
        self.decode_stream = DecodeStream(self.tokenizer.decode_prefix_token_ids)
        text = self.tokenizer.decode_continuation(token_ids) if token_ids else ""
        self.text_length += len(text)
        return text

    def _step_decode_stream(self, token_id: int) -> str:
        self.pending_token_ids.append(token_id)
        try:
            text = self.decode_stream.step(self.tokenizer.backend_tokenizer, token_id)
        except Exception:
            # With byte fallback, one invalid byte changes how the preceding bytes decode.
            return self.flush()
        if text is None:
            return self.flush() if len(self.pending_token_ids) == MAX_PENDING_TOKENS else ""
        self.pending_token_ids.clear()
        self.text_length += len(text)
        return text


def compute_decoded_offsets(tokenizer: Tokenizer, token_ids: Sequence[int]) -> list[int]:
    """Returns the character offset of each token in the text that `token_ids` decode to."""
    detokenizer = IncrementalDetokenizer(tokenizer, is_continuation=False)
    offsets = []
    for token_id in token_ids:
        detokenizer.decode_token(token_id)
        offsets.append(detokenizer.last_token_offset)
    return offsets


class StopStringFilter:
    """Truncates text at the first stop string, and buffers text that could begin a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stop_strings = tuple(sorted(stop for stop in stop_strings if stop))
        self.pending_text = ""
        # For each incomplete match: its start offset in `pending_text`, and the text matched so far
        self.partial_matches: set[tuple[int, str]] = set()
        self.is_stopped = False

    def filter_text(
        self, text: str, is_final: bool, skipped_token_text: str = "", can_stop: bool = True
    ) -> str:
        """Appends `text`, and returns the text that is now known not to be part of a stop string.

        Sets `is_stopped` on a match. With `is_final`, no text stays buffered. Without `can_stop`,
        a stop string that ends in this call is ignored.

        `skipped_token_text` is the text of a token that follows `text` but is omitted from the
        response. A stop string may include that token or skip it, but cannot begin inside it.
        """
        if not self.stop_strings:
            return text

        # A candidate is a possible match: its start offset, the text from that offset onwards
        # (the tail), and the length that the tail had before this call.
        candidates = [(start, tail + text, len(tail)) for start, tail in self.partial_matches]
        candidates += [
            (len(self.pending_text) + offset, text[offset:], 0) for offset in range(len(text))
        ]
        text = self.pending_text + text
        if skipped_token_text:
            candidates += [
                (start, tail + skipped_token_text, previous_length)
                for start, tail, previous_length in candidates
            ]
            candidates.append((len(text), skipped_token_text, 0))

        if can_stop:
            match_starts = [
                start
                for start, tail, previous_length in candidates
                if self._has_new_match(tail, previous_length)
            ]
            if match_starts:
                self.is_stopped = True
                return text[: min(match_starts)]

        partial_matches = []
        if not is_final:
            partial_matches = [
                (start, tail) for start, tail, _ in candidates if self._is_stop_prefix(tail)
            ]
        released_length = min(partial_matches)[0] if partial_matches else len(text)
        self.pending_text = text[released_length:]
        self.partial_matches = {(start - released_length, tail) for start, tail in partial_matches}
        return text[:released_length]

    def _has_new_match(self, tail: str, previous_length: int) -> bool:
        """A stop string that ended within `previous_length` ended while `can_stop` was false."""
        return tail.startswith(self.stop_strings) and any(
            len(stop) > previous_length and tail.startswith(stop) for stop in self.stop_strings
        )

    def _is_stop_prefix(self, tail: str) -> bool:
        """Whether `tail` is a proper prefix of a stop string."""
        index = bisect.bisect_right(self.stop_strings, tail)
        return index < len(self.stop_strings) and self.stop_strings[index].startswith(tail)
