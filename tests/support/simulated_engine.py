"""The simulated engine in this process, on a virtual clock."""

import itertools
import random
from array import array

from batchscope.engine.factory import create_engine, load_model
from batchscope.engine.simulated_loader import SimulatedModelLoader
from batchscope.protocol import AddSequenceRequest
from batchscope.scheduler.sequence import SamplingParams
from batchscope.simulator.deployment import build_simulated_load_request
from batchscope.simulator.model_runner import SimulatedDeviceClock
from support.reports import collect_reports

SHARED_PREFIX_TOKEN_ID = 7
FIRST_UNIQUE_TOKEN_ID = 100
REAL_PROMPT_TOKENS = 80  # the assumed length of the demo's text prompts


class VirtualClock(SimulatedDeviceClock):
    """Runs steps back to back from time 0. Waiting advances `now` instead of sleeping."""

    def __init__(self):
        super().__init__()
        self.now = 0.0

    def schedule_step(self, step_seconds, not_before):
        start_time = max(self.busy_until, self.now)
        self.busy_until = start_time + step_seconds
        return start_time, self.busy_until

    def wait_until(self, deadline):
        self.now = max(self.now, deadline)


def make_prompt(sequence_id, prompt_tokens, shared_prefix_tokens):
    """Returns int32 token ids. Two sequences' prompts differ right after their shared prefix."""
    prefix = array("i", [SHARED_PREFIX_TOKEN_ID]) * shared_prefix_tokens
    suffix_tokens = prompt_tokens - shared_prefix_tokens
    suffix = array("i", [FIRST_UNIQUE_TOKEN_ID + sequence_id]) * suffix_tokens
    return bytearray(prefix + suffix)


class SimulatedEngineHarness:
    """The engine that `--simulate` builds from `settings`, and its reports."""

    def __init__(self, settings):
        self.clock = VirtualClock()
        self.reports = []
        self.sequence_ids = itertools.count()
        loader = SimulatedModelLoader(settings, build_simulated_load_request(settings), self.clock)
        model = load_model(settings, loader)
        self.engine_info = model.engine_info
        self.engine = create_engine(model, collect_reports(self.reports))

    def submit_request(self, prompt_tokens, output_tokens, shared_prefix_tokens=0):
        sequence_id = next(self.sequence_ids)
        seed = random.Random(sequence_id).getrandbits(64)
        request = AddSequenceRequest(
            sequence_id=sequence_id,
            token_ids=make_prompt(sequence_id, prompt_tokens, shared_prefix_tokens),
            num_prompt_tokens=prompt_tokens,
            sampling_params=SamplingParams(max_tokens=output_tokens, seed=seed),
            request_id=sequence_id,
        )
        self.engine.handle_command(request)

    def run_until_idle(self):
        """Returns the StepRecord of every step so far."""
        while self.engine.is_busy:
            self.engine.step()
        return [report.step for report in self.reports if report.step]

    def measure_tokens_per_s(self, load_command):
        """Returns the throughput of a demo's closed-loop load, after each user's first response."""
        user_count = load_command.user_count
        output_tokens = load_command.output_tokens
        prompt_tokens = load_command.prompt_tokens
        if load_command.use_real_prompts:
            prompt_tokens = REAL_PROMPT_TOKENS
        shared_prefix_tokens = round(load_command.prefix_fraction * prompt_tokens)

        def run_closed_loop(request_count):
            """Returns the total output tokens and the time, after `request_count` more requests."""
            submitted_count = 0
            while submitted_count < request_count:
                self.engine.step()
                while len(self.engine.sequences) < user_count:
                    self.submit_request(prompt_tokens, output_tokens, shared_prefix_tokens)
                    submitted_count += 1
            return sum(len(report.outputs) for report in self.reports), self.clock.busy_until

        # The first responses have staggered lengths, so that the users are not in lockstep.
        for user_index in range(user_count):
            first_output_tokens = 1 + output_tokens * user_index // user_count
            self.submit_request(prompt_tokens, first_output_tokens, shared_prefix_tokens)
        start_tokens, start_time = run_closed_loop(user_count + 1)
        end_tokens, end_time = run_closed_loop(user_count + 3)
        return (end_tokens - start_tokens) / (end_time - start_time)
