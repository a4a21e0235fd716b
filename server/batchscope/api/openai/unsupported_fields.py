"""Request fields of other servers that Batchscope does not implement and must not ignore.

Each table maps a field to its neutral values: the values that do not change the output, and are
therefore accepted. Null and an empty string, list or object are neutral for every field.

A field that is in no request schema and in no table here is ignored. Such a field is either unknown
or, like `user`, `metadata` and `priority`, cannot change the output.
"""

from collections.abc import Mapping
from typing import Any

from batchscope.api.http.errors import ApiError

NeutralValuesByField = dict[str, tuple[object, ...]]


def _declare_fields(names: str, *neutral_values: object) -> NeutralValuesByField:
    """Maps each of the space-separated `names` to `neutral_values`."""
    return dict.fromkeys(names.split(), neutral_values)


OPENAI_FIELDS = {
    **_declare_fields("suffix audio web_search_options moderation"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
VLLM_FIELDS = {
    **_declare_fields(
        "structured_outputs structural_tag guided_json guided_regex guided_choice guided_grammar "
        "allowed_token_ids bad_words prompt_embeds prompt_logprobs logprob_token_ids "
        "logits_processors repetition_detection thinking_token_budget kv_transfer_params vllm_xargs"
    ),
    **_declare_fields(
        "use_beam_search include_stop_str_in_output return_token_ids return_tokens_as_token_ids "
        "return_prompt_text",
        False,
    ),
    **_declare_fields("skip_special_tokens include_reasoning length_penalty", 1),
}
LLAMA_CPP_FIELDS = {
    **_declare_fields(
        "grammar json_schema lora samplers input_prefix input_suffix input_extra image_data "
        "multimodal_data system_prompt response_fields"
    ),
    **_declare_fields(
        "mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range n_probs n_indent "
        "post_sampling_probs return_tokens thinking_forced_open",
        0,
    ),
    **_declare_fields("typical_p typ_p tfs_z repeat_penalty n_cmpl", 1),
    **_declare_fields("n_predict reasoning_budget thinking_budget_tokens adaptive_target", -1),
    **_declare_fields("top_n_sigma t_max_predict_ms", -1, 0),
    "min_keep": (0, 1),
    "reasoning_format": ("none", "auto", "deepseek"),
}
SGLANG_FIELDS = {
    **_declare_fields(
        "regex ebnf stop_regex lora_path custom_logit_processor custom_params session_params "
        "sampling_params max_new_tokens sampling_seed input_ids"
    ),
    **_declare_fields(
        "no_stop_trim min_new_tokens return_logprob return_hidden_states return_routed_experts", 0
    ),
}
OTHER_SERVER_FIELDS = {
    **_declare_fields(
        "reasoning thinking think system options format num_predict max_output_tokens "
        "stop_sequences"
    ),
    **_declare_fields("top_a no_repeat_ngram_size smoothing_factor epsilon_cutoff eta_cutoff", 0),
    "num_beams": (1,),
}
# These fields change the prompt's tokens, so /tokenize rejects them too.
PROMPT_FIELDS = {
    **_declare_fields("chat_template documents truncate_prompt_tokens"),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
}
GENERATION_FIELDS = (
    OPENAI_FIELDS
    | VLLM_FIELDS
    | LLAMA_CPP_FIELDS
    | SGLANG_FIELDS
    | OTHER_SERVER_FIELDS
    | PROMPT_FIELDS
)
TOKENIZE_FIELDS = (
    PROMPT_FIELDS
    | _declare_fields("with_pieces return_token_strs", False)
    | {"parse_special": (1,)}
)
CHAT_ONLY_FIELDS = {
    **_declare_fields("tools functions chat_template_kwargs"),
    **_declare_fields("tool_choice function_call", "auto", "none"),
    "reasoning_effort": ("none",),
    "enable_thinking": (False,),
}
# llama.cpp's options for which tokens a penalty covers. Rejected only if a penalty is set.
PENALTY_SCOPE_FIELDS = {"repeat_last_n": (-1,), "penalize_nl": (True,)}


def reject_unsupported_fields(
    fields: dict[str, Any],
    neutral_values: Mapping[str, tuple[object, ...]],
    reason: str = "is not supported, and would change the answer.",
) -> None:
    """Raises ApiError for the first of `fields` that has a listed name and a non-neutral value."""
    for name, value in fields.items():
        if name in neutral_values and value not in (None, "", [], {}, *neutral_values[name]):
            raise ApiError(reason, name)


def build_not_found_error(path: str) -> ApiError:
    """Returns a 404 error that suggests an alternative to `path`."""
    remedy = "It generates text at /v1/chat/completions and /v1/completions."
    if "/embeddings" in path:
        remedy = "It runs no embedding models, so send these to another server."
    elif "/responses" in path:
        remedy = "Use /v1/chat/completions, which takes tools and JSON schemas too."
    elif "/batches" in path or "/files" in path:
        remedy = "Run a batch file with `batchscope batch`."
    return ApiError(f"Batchscope does not support {path[:200]}. {remedy}", status_code=404)
