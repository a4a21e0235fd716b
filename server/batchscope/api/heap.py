"""Returns freed heap memory to the OS after a burst of long prompts. glibc would retain it."""

import asyncio
import contextlib
import ctypes

TOKENS_BETWEEN_TRIMS = 1 << 20
TRIM_DELAY_SECONDS = 0.5


class HeapTrimmer:
    """Calls `malloc_trim` once for every `TOKENS_BETWEEN_TRIMS` recorded prompt tokens."""

    def __init__(self) -> None:
        self.tokens_since_trim = 0

    def record_tokens(self, token_count: int) -> None:
        """Counts prompt tokens that entered or left the queue.

        Both events free memory: the request body on entry, and the token ids on exit.
        """
        if self.tokens_since_trim < TOKENS_BETWEEN_TRIMS <= self.tokens_since_trim + token_count:
            asyncio.get_running_loop().call_later(TRIM_DELAY_SECONDS, self._trim_heap)
        self.tokens_since_trim += token_count

    def _trim_heap(self) -> None:
        self.tokens_since_trim = 0
        with contextlib.suppress(AttributeError):  # only glibc has malloc_trim
            asyncio.get_running_loop().run_in_executor(None, ctypes.CDLL(None).malloc_trim, 0)
