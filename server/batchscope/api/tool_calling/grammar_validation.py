"""Compiles each new grammar in a resource-limited subprocess before the engine receives it.

An invalid or too complex grammar therefore causes only a 400 response, and cannot harm the engine.
"""

import asyncio
import contextlib
import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from batchscope.api.http.errors import ApiError
from batchscope.api.tool_calling.grammar_builder import OutputGrammar
from batchscope.structured_output.validation_process import MAX_CPU_SECONDS, MAX_MEMORY_BYTES

MAX_CACHED_RESULTS = 1024
MAX_PENDING_VALIDATIONS = 1024
MAX_ERROR_LENGTH = 1000
TOO_COMPLEX_MESSAGE = (
    f"compiling it takes more than {MAX_CPU_SECONDS} s or {MAX_MEMORY_BYTES >> 20} MiB, or goes "
    "too deep. Use fewer of `allOf`, `anyOf`, `$ref` and `pattern` inside each other."
)


class GrammarValidator:
    """The subprocess starts with the first grammar, and exits when its standard input closes."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1)
        self.process: subprocess.Popen[str] | None = None
        self.error_by_grammar_hash: dict[bytes, str] = {}  # "" if the grammar compiles
        self.pending_count = 0

    async def validate_grammar(self, grammar: OutputGrammar) -> None:
        """Raises ApiError if `grammar` does not compile, or too many validations are pending."""
        grammar_hash = hashlib.sha256(grammar.text.encode()).digest()
        error = self.error_by_grammar_hash.get(grammar_hash)
        if error is None:
            if self.pending_count == MAX_PENDING_VALIDATIONS:
                raise ApiError(
                    f"{MAX_PENDING_VALIDATIONS} requests wait for a schema to compile.",
                    status_code=429,
                )
            self.pending_count += 1
            try:
                error = await asyncio.wrap_future(
                    self.executor.submit(self._compile_with_cache, grammar_hash, grammar.text)
                )
            finally:
                self.pending_count -= 1
        if error:
            raise grammar.to_api_error(error)

    def _compile_with_cache(self, grammar_hash: bytes, grammar_text: str) -> str:
        # An earlier task in the executor's queue may have compiled the same grammar.
        if grammar_hash not in self.error_by_grammar_hash:
            if len(self.error_by_grammar_hash) == MAX_CACHED_RESULTS:
                oldest_hash = next(iter(self.error_by_grammar_hash))
                del self.error_by_grammar_hash[oldest_hash]
            error = self._compile_in_subprocess(grammar_text)
            self.error_by_grammar_hash[grammar_hash] = error[:MAX_ERROR_LENGTH]
        return self.error_by_grammar_hash[grammar_hash]

    def _compile_in_subprocess(self, grammar_text: str) -> str:
        """Returns the compiler's error message, or "" if `grammar_text` compiles."""
        if not self.process or self.process.poll() is not None:
            self.process = _start_validation_process()
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(grammar_text), file=self.process.stdin, flush=True)
        if result_line := self.process.stdout.readline():
            return json.loads(result_line)
        if self.process.wait() >= 0:  # a resource limit would have killed it with a signal
            raise ApiError("Schemas cannot be compiled. See the server's log.", status_code=500)
        return TOO_COMPLEX_MESSAGE


def _start_validation_process() -> "subprocess.Popen[str]":
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "batchscope.structured_output.validation_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # so that Ctrl-C in the terminal signals only the server
        )
    except OSError as error:
        raise ApiError(
            f"Cannot start a process to compile schemas: {error}", status_code=503
        ) from None


GRAMMAR_VALIDATOR = GrammarValidator()
