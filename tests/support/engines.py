"""Engines in the test's own process, on any backend."""

import math
import random
from array import array
from collections import defaultdict
from itertools import chain, cycle

import torch

from batchscope.backends import make_backend
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.device import Device
from batchscope.cost_model.counting import StepCostCounter
from batchscope.cost_model.hardware import HardwareCeilings
from batchscope.cost_model.online_step_time import OnlineStepTimeModel
from batchscope.engine.engine import Engine
from batchscope.model.decoder import Decoder
from batchscope.model.loading.checkpoint import open_weights
from batchscope.model.loading.source import find_model
from batchscope.model_config.workload import StepLimits
from batchscope.protocol import AddSequenceRequest
from batchscope.scheduler.kv_cache.block_pool import get_num_required_blocks
from batchscope.scheduler.kv_cache.sizing import StateCapacity
from batchscope.scheduler.output import MAX_PROMPT_LOGPROB_ROWS
from batchscope.scheduler.scheduler import Scheduler
from batchscope.scheduler.sequence import SamplingParams
from batchscope.worker.model_runner import DeviceModelRunner
from support.reports import collect_reports


def make_device(backend_name, dtype=torch.float32):
    """Without a GPU, the cuda backend runs on the CPU in Triton's interpreter."""
    if backend_name != "cuda":
        return Device(dtype, thread_count=2)
    from batchscope.backends.cuda.device import CudaDevice
    from support.gpus import InterpreterDevice

    return CudaDevice(dtype) if torch.cuda.is_available() else InterpreterDevice(dtype)


def make_random_token_ids(count, seed=0, vocab_size=256):
    return random.Random(seed).choices(range(vocab_size), k=count)


def make_decoder(
    model,
    backend_name,
    dtype=torch.float32,
    max_step_tokens=512,
    max_sequences=4,
    block_count=32,
    weights=None,
    formats=None,
):
    """Loads `model` with caches full of NaN, so that reading an unwritten slot fails a test."""
    source = find_model(str(model))
    step_limits = StepLimits(
        max_tokens=max_step_tokens,
        max_sequences=max_sequences,
        max_logit_rows=max_sequences + MAX_PROMPT_LOGPROB_ROWS,
        max_context_tokens=min(source.model_config.max_position_embeddings, 1024),
    )
    device = make_device(backend_name, dtype)
    backend = make_backend(backend_name, device, source.model_config, step_limits, formats)
    decoder = Decoder(backend, weights or open_weights(source))
    decoder.allocate_cache(block_count, state_count=2 * max_sequences)
    for cache in chain(decoder.kv_caches, *decoder.state_caches):
        cache.fill_(torch.nan)
    return decoder


def compute_all_logits(decoder, token_ids, chunk_sizes=(41, 1, 1, 30)):
    """Returns the logits at every position, computed in chunks that cycle through `chunk_sizes`."""
    block_table = array("i", reversed(range(get_num_required_blocks(len(token_ids)))))
    chunk_logits = []
    start = 0
    for chunk_size in cycle(chunk_sizes):
        if start >= len(token_ids):
            break
        chunk_token_ids = array("i", token_ids[start : start + chunk_size])
        logit_rows = range(len(chunk_token_ids))
        batch = ForwardBatch.from_chunks([(chunk_token_ids, start, block_table)], logit_rows)
        chunk_logits.append(decoder(batch).cpu().clone())
        start += chunk_size
    return torch.cat(chunk_logits)


class EngineHarness:
    """Runs sequences, and keeps their outputs and the logits that each token was sampled from."""

    def __init__(
        self, decoder, max_step_tokens=None, block_count=None, overlap=False, padding_token_ids=()
    ):
        backend = decoder.backend
        max_sequences = min(backend.step_limits.max_sequences, max_step_tokens or math.inf)
        num_reserved_states = 0
        if decoder.state_caches:
            num_reserved_states = len(decoder.state_caches[0].recurrent_states) - max_sequences
        state_capacity = StateCapacity(max_sequences, num_reserved_states)
        self.pool = state_capacity.create_block_pool(block_count or len(decoder.kv_caches[0]))
        self.runner = DeviceModelRunner(decoder, padding_token_ids)
        self.reports = []
        self.engine = Engine(
            runner=self.runner,
            scheduler=Scheduler(self.pool, max_sequences),
            step_time_model=OnlineStepTimeModel(
                StepCostCounter(backend.model_config, backend.formats),
                HardwareCeilings("test", flops=1e12, bandwidth=5e10, memory=1e10),
            ),
            send_event=collect_reports(self.reports),
            enable_overlap=overlap,
        )
        if max_step_tokens:
            self.engine.max_step_tokens = max_step_tokens

        self.logits = defaultdict(list)
        sample_tokens = self.runner.sampler.sample_tokens

        def record_logits(logits, chunks, *arguments):
            for row, chunk in zip(logits, chunks):
                self.logits[chunk.sequence.id].append(row.clone())
            return sample_tokens(logits, chunks, *arguments)

        self.runner.sampler.sample_tokens = record_logits

    def submit(self, sequence_id, prompt, request_id=None, vocabulary=(), **sampling_options):
        if vocabulary:
            self.engine.grammar_manager.load_vocabulary(vocabulary)
        request = AddSequenceRequest(
            sequence_id=sequence_id,
            token_ids=bytearray(array("i", prompt)),
            num_prompt_tokens=len(prompt),
            sampling_params=SamplingParams(**sampling_options),
            request_id=sequence_id if request_id is None else request_id,
        )
        self.engine.handle_command(request)
        return self

    def run_until_idle(self):
        """Runs all sequences to their end, and asserts that no KV block has leaked."""
        while self.engine.is_busy:
            self.engine.step()
        assert not self.pool.num_used_blocks
        return self

    def get_outputs(self, sequence_id):
        outputs = (output for report in self.reports for output in report.outputs)
        return [output for output in outputs if output.sequence_id == sequence_id]

    def get_token_ids(self, sequence_id):
        outputs = self.get_outputs(sequence_id)
        return [output.token_id for output in outputs if output.token_id is not None]

    def was_preempted(self, sequence_id):
        return any((sequence_id, "preempted") in report.phase_changes for report in self.reports)
