"""The peer table's five bursts, against any OpenAI-compatible server: `bench/race.py URL`."""

import sys

from batchscope_loadtest.workloads.workload import DEFAULT_SAMPLING_PARAMS
from load import make_body_factory, measure_throughput, run_request_burst

TOP_P_ONLY = {"temperature": 1.0, "top_p": 0.9, "top_k": 0, "min_p": 0}
# Users, prompt tokens, output tokens, and sampling parameters.
BURSTS = (
    (1, 128, 128, DEFAULT_SAMPLING_PARAMS),
    (8, 128, 128, DEFAULT_SAMPLING_PARAMS),
    (64, 128, 128, DEFAULT_SAMPLING_PARAMS),
    (16, 1024, 128, DEFAULT_SAMPLING_PARAMS),
    (64, 16, 64, TOP_P_ONLY),
)

if __name__ == "__main__":
    [url] = sys.argv[1:]
    run_request_burst(url, 4, make_body_factory(16, 8))
    for user_count, prompt_tokens, output_tokens, sampling_params in BURSTS:
        make_body = make_body_factory(prompt_tokens, output_tokens, **sampling_params)
        throughput = measure_throughput(url, user_count, make_body)
        print(f"{user_count} x ({prompt_tokens} + {output_tokens}): {throughput:,.0f} tokens/s")
