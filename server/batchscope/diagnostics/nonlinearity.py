"""Measures how far each layer's MLP is from linear, on real weights and real text."""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from batchscope.backends.base import LinearWeights
from batchscope.backends.batch import ForwardBatch
from batchscope.backends.device import Device
from batchscope.backends.reference import ReferenceBackend
from batchscope.model.decoder import Decoder
from batchscope.model.loading.checkpoint import open_weights
from batchscope.model.loading.source import ModelSource
from batchscope.model_config.formats import ModelFormats
from batchscope.model_config.workload import StepLimits
from batchscope.scheduler.kv_cache.block_pool import get_num_required_blocks
from batchscope.utils.errors import SetupError


@dataclass(frozen=True)
class MlpNonlinearity:
    """The additivity error of an MLP f is |f(a + b) - (f(a) + f(b))| / |f(a) + f(b)|, averaged over
    the inputs a and b of adjacent tokens. The field names are keys of `inspect --json`."""

    layer: int
    negative_gates: float  # the fraction of gate pre-activations below 0
    with_gate: float  # the additivity error of the MLP
    without_gate: float  # the additivity error of the up and down projections alone


class MlpInputRecorder(ReferenceBackend):
    """A reference backend that appends the input of each MLP to `mlp_inputs`."""

    mlp_inputs: list[Tensor]

    def swiglu(self, x: Tensor, gate_up: LinearWeights) -> Tensor:
        self.mlp_inputs.append(x)
        return super().swiglu(x, gate_up)


def measure_mlp_nonlinearity(source: ModelSource, token_ids: list[int]) -> list[MlpNonlinearity]:
    """Runs `token_ids` through the model in float32, and returns a result for each layer."""
    model_config = source.model_config
    device = Device(torch.float32)
    weight_bytes = torch.float32.itemsize * model_config.parameter_count
    if weight_bytes > device.get_available_bytes():
        raise SetupError(
            f"Too little memory: --text needs {weight_bytes / 1e9:.0f} GB. Use a smaller model."
        )
    num_tokens = len(token_ids)
    step_limits = StepLimits(
        max_tokens=num_tokens, max_sequences=1, max_logit_rows=1, max_context_tokens=num_tokens
    )
    formats = ModelFormats.from_dtype("float32")
    backend = ReferenceBackend(device, model_config, formats, step_limits)
    recorder = MlpInputRecorder(device, model_config, formats, step_limits)
    recorder.mlp_inputs = []
    decoder = Decoder(recorder, open_weights(source))
    num_blocks = get_num_required_blocks(num_tokens)
    decoder.allocate_cache(num_blocks)
    chunk = (array("i", token_ids), 0, array("i", range(num_blocks)))
    decoder(ForwardBatch.from_chunks([chunk], logit_indices=[0]))

    def compute_additivity_error(
        activations_of_sums: Tensor, activations: Tensor, down_proj: LinearWeights
    ) -> float:
        outputs_of_sums = backend.linear(activations_of_sums, down_proj)
        outputs = backend.linear(activations, down_proj)
        sums_of_outputs = outputs[:-1] + outputs[1:]
        errors = (outputs_of_sums - sums_of_outputs).norm(dim=1) / sums_of_outputs.norm(dim=1)
        return float(errors.mean())

    results = []
    for layer_index, ((_, mlp), inputs) in enumerate(zip(decoder.layers, recorder.mlp_inputs)):
        input_sums = inputs[:-1] + inputs[1:]
        gate, up = backend.linear(inputs, mlp.gate_up_proj).chunk(2, dim=1)
        _, up_of_sums = backend.linear(input_sums, mlp.gate_up_proj).chunk(2, dim=1)
        gated = backend.swiglu(inputs, mlp.gate_up_proj)
        gated_of_sums = backend.swiglu(input_sums, mlp.gate_up_proj)
        results.append(
            MlpNonlinearity(
                layer=layer_index,
                negative_gates=float((gate < 0).float().mean()),
                with_gate=compute_additivity_error(gated_of_sums, gated, mlp.down_proj),
                without_gate=compute_additivity_error(up_of_sums, up, mlp.down_proj),
            )
        )
    return results
