"""Real chat prompts for timing drafts. Random token ids would inflate the acceptance rate."""

import asyncio
import itertools
import time

from batchscope_client.client import CompletionClient
from batchscope_loadtest.workloads.workload import DEFAULT_SAMPLING_PARAMS

OUTPUT_TOKENS = 96
CHAT_PROMPTS = {
    "chat": [
        "How does a refrigerator keep food cold?",
        "Give me advice on moving to a new city alone.",
    ],
    "code": [
        "Write a Python function that counts the words in a file and returns the ten commonest.",
        "Write a JavaScript function that checks whether the brackets in a string are balanced.",
    ],
    "edit": [
        "Fix the spelling and print the whole text:\nOur bakery opens at seven on weekdays and at "
        "eight on Sundays. Bread is baked twise a day, and whatever is left at closing goes to the "
        "shelter on Mill Street. Orders for cakes must be plased three days ahead. We cannot "
        "promise that anything is free of nuts.",
        "Change the limit from 3 to 5 and print all of the code:\n```python\ndef fetch(url):\n"
        "    for attempt in range(3):\n        try:\n            return download(url)\n"
        "        except TimeoutError:\n            time.sleep(2 ** attempt)\n"
        "    raise RuntimeError(f'gave up on {url}')\n```",
    ],
}


def measure_chat_throughput(url: str, user_count: int, prompts: list[str]) -> float:
    """Returns output tokens per second, prefill included. Each user takes the next prompt from a
    shared queue, until every user and every prompt has had a request."""
    request_count = max(user_count, len(prompts))
    pending_requests = zip(range(request_count), itertools.cycle(prompts))

    async def run_user(client: CompletionClient) -> int:
        output_tokens = 0
        for seed, prompt in pending_requests:
            body = {
                "messages": [{"role": "user", "content": prompt}],
                "max_tokens": OUTPUT_TOKENS,
                **DEFAULT_SAMPLING_PARAMS,
                "seed": seed,
                "cache_salt": f"{user_count} {seed}",
            }
            stream = await client.stream_completion(body)
            if stream.error:
                raise RuntimeError(stream.error)
            output_tokens += stream.output_tokens
        return output_tokens

    async def run_users() -> float:
        async with CompletionClient(url) as client:
            start_time = time.perf_counter()
            token_counts = await asyncio.gather(*(run_user(client) for _ in range(user_count)))
            return sum(token_counts) / (time.perf_counter() - start_time)

    return asyncio.run(run_users())
