"""Tiny checkpoints with random weights, created and saved by transformers."""

import json

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
VOCAB_SIZE = 258  # every byte, <|im_start|> and <|im_end|>
# These sizes are not multiples of any SIMD vector or panel width, so they exercise the padding.
BASE_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": VOCAB_SIZE - 1,
}
MOE_CONFIG = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
LINEAR_ATTENTION_CONFIG = {
    "num_hidden_layers": 3,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 70,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
# Overrides of BASE_CONFIG that together cover every layer type.
ARCHITECTURE_CONFIGS = {
    "window": {"model_type": "mistral", "sliding_window": 37},
    "experts": {
        "model_type": "qwen3_moe",
        "mlp_only_layers": [0],
        "num_hidden_layers": 3,
        **MOE_CONFIG,
    },
    "linear": {"model_type": "qwen3_5_text", **LINEAR_ATTENTION_CONFIG},
    "linear with experts": {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 14,
        **LINEAR_ATTENTION_CONFIG,
        **MOE_CONFIG,
    },
}


def make_byte_tokenizer(template=CHATML_TEMPLATE, **special_tokens):
    """A byte-level BPE tokenizer without merges: one token per byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {character: token_id for token_id, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab=vocab, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, **special_tokens
    )


def make_model(model_type="llama", **config):
    """A transformers model with seeded random weights. `config` overrides BASE_CONFIG."""
    torch.manual_seed(0)
    hf_config = AutoConfig.for_model(model_type, **BASE_CONFIG | config)
    return randomize_weights(AutoModelForCausalLM.from_config(hf_config).eval())


def randomize_weights(model):
    """The default initialization has zero biases, unit norm weights and almost uniform attention,
    which would hide bugs."""
    for name, weight in model.named_parameters():
        has_norm_offset = "qwen3_5" in model.config.model_type and "linear_attn" not in name
        mean = 1.0 if "norm" in name and not has_norm_offset else 0.0
        weight.data.normal_(mean, std=0.15)
        if "A_log" in name:  # decay rates that range from negligible to immediate
            weight.data += torch.linspace(-5, 1, len(weight))
    return model


def save_checkpoint(
    directory, model_type="llama", model=None, tokenizer=None, max_shard_size="1GB", **config
):
    """Save `model`, or else `make_model(model_type, **config)`. Returns `directory`."""
    if model is None:
        model = make_model(model_type, **config)
    if tokenizer is None:
        tokenizer = make_byte_tokenizer()
    model.save_pretrained(directory, max_shard_size=max_shard_size)
    tokenizer.save_pretrained(directory)
    return directory


def update_json_file(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def compute_model_logits(model, token_ids):
    """The logits of a transformers model at every position of `token_ids`."""
    return model(torch.tensor([token_ids])).logits[0]


def compute_reference_logits(directory, token_ids, dtype=torch.float32):
    """The logits that transformers computes in `dtype` from the checkpoint in `directory`."""
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype)
    return compute_model_logits(model, token_ids).float()
