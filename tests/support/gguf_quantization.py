"""llama.cpp's Q8_0 and Q4_0 formats, simulated in transformers as an accuracy baseline."""

import torch
from transformers import AutoModelForCausalLM

GROUP_SIZE = 32
CHUNK_ROW_COUNT = 128  # weights are quantized in chunks, to keep the temporary tensors small


def fake_quantize_q8_0(x):
    groups = x.unflatten(-1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    quantized_values = (groups / scales).round()
    return (quantized_values * scales.half()).flatten(-2)


def fake_quantize_q4_0(x):
    groups = x.unflatten(-1, (-1, GROUP_SIZE))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    quantized_values = (groups / scales).nan_to_num().round().clamp(max=7)
    return (quantized_values * scales.half()).flatten(-2)


def fake_quantize_model(model, fake_quantize_weight):
    """As llama.cpp does on a CPU, keep the LM head in 8 bits and quantize matmul inputs to 8."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            fake_quantize = fake_quantize_q8_0 if module is model.lm_head else fake_quantize_weight
            for rows in module.weight.split(CHUNK_ROW_COUNT):
                rows.copy_(fake_quantize(rows))
            module.register_forward_pre_hook(lambda _, inputs: fake_quantize_q8_0(inputs[0]))


@torch.no_grad()
def compute_logprobs_by_format(model_name, tokenized_texts):
    """Maps "float32", "Q8_0" and "Q4_0" to a list with the logprobs of each tokenized text."""
    quantizers = {"float32": None, "Q8_0": fake_quantize_q8_0, "Q4_0": fake_quantize_q4_0}
    logprobs_by_format = {}
    for format_name, fake_quantize_weight in quantizers.items():
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        if fake_quantize_weight:
            fake_quantize_model(model, fake_quantize_weight)
        logprobs_by_format[format_name] = [
            model(torch.tensor([token_ids])).logits[0].log_softmax(1)
            for token_ids in tokenized_texts
        ]
        del model
    return logprobs_by_format
