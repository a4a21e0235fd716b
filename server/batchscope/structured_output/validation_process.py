"""A process that compiles each grammar before the engine does, under CPU, memory and stack limits.

llguidance bounds most of its work, but not all: intersections of schemas can grow exponentially,
and a long chain of references overflows the stack. Such a grammar terminates this process.

Each input line is a grammar, and each output line is that grammar's error message, or "". Both are
JSON strings.
"""

import contextlib
import json
import resource
import signal
import sys
import threading

MAX_CPU_SECONDS = 2
MAX_MEMORY_BYTES = 512 << 20
STACK_BYTES = 1 << 20  # less than the engine's threads have, so a deep recursion fails here first
MAX_GENERATED_BYTES = 16
ALLOWED_TOKEN_BIAS = 200  # marks an allowed token in `compute_logit_bias`, one byte for each token


def main() -> None:
    from batchscope.structured_output.compiler import compile_grammar, make_tokenizer

    tokenizer = make_tokenizer([bytes([byte]) for byte in range(255)])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the hard limit is already lower
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # SIGPROF terminates the process
        matcher = compile_grammar(tokenizer, json.loads(line))
        # Generating a few bytes detects a schema that refers only to itself.
        for _ in range(MAX_GENERATED_BYTES):
            if matcher.is_stopped():
                break
            token_id = matcher.compute_logit_bias().find(ALLOWED_TOKEN_BIAS)
            if token_id < 0:
                break
            matcher.consume_token(token_id)
        is_dead_end = matcher.is_stopped() and not matcher.is_accepting()
        error = matcher.get_error()
        if is_dead_end and not error:
            error = "no JSON value matches it."
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=main).start()
