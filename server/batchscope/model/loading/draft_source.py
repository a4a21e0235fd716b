"""Finds the model that `--draft` names, and validates it against the target model. Imports no
torch."""

from pathlib import Path

from batchscope.model.loading.source import ModelSource, find_model
from batchscope.model.loading.tokenizer import load_tokenizer
from batchscope.utils.errors import SetupError

DRAFT_ERROR_PREFIX = "Cannot use the draft"


def find_draft_model(
    name: str | None, target_source: ModelSource, download: bool = True
) -> ModelSource | None:
    """Returns the draft model `name`, or None if `name` is None or "lookup", which need no second
    model. Raises SetupError if the draft cannot propose tokens for `target_source`."""
    if name is None:
        return None
    reject_linear_attention(target_source)
    if name.lower() == "lookup":
        return None
    try:
        draft_source = find_model(name, download=download)
        _validate_draft_model(draft_source, target_source)
    except SetupError as error:
        raise SetupError(f"{DRAFT_ERROR_PREFIX} {name}: {error} Or give --draft lookup.") from None
    return draft_source


def reject_linear_attention(
    target_source: ModelSource, draft_source: ModelSource | None = None
) -> None:
    """Raises SetupError if either model has linear attention, which rules out speculation."""
    for source in (target_source, draft_source):
        if source is None:
            continue
        if reason := _describe_linear_attention(source):
            raise SetupError(f"{reason} Go without a draft.")


def _validate_draft_model(draft_source: ModelSource, target_source: ModelSource) -> None:
    # A context of one token checks the architecture without limiting the draft's context length.
    if reason := draft_source.model_config.get_rejection_reason(context_tokens=1):
        raise SetupError(reason)
    if reason := _describe_linear_attention(draft_source):
        raise SetupError(reason)
    if mismatch := _describe_tokenizer_mismatch(draft_source, target_source):
        raise SetupError(
            f"its tokenizer is not that of {target_source.name}: {mismatch}. "
            "Use a smaller model of the same family."
        )


def _describe_linear_attention(source: ModelSource) -> str | None:
    """Why linear attention rules out speculation with `source`, or None if it has none."""
    if not source.model_config.delta_net_layers:
        return None
    return (
        f"{source.name} has linear attention, whose state cannot be rolled back after a rejected "
        "draft token."
    )


def _describe_tokenizer_mismatch(
    draft_source: ModelSource, target_source: ModelSource
) -> str | None:
    """The first difference between the two models' vocabularies, or None if they are equal."""
    if not draft_source.directory or not target_source.directory:
        are_both_built_in = draft_source.directory == target_source.directory
        draft_vocab_size = draft_source.model_config.vocab_size
        if are_both_built_in and draft_vocab_size == target_source.model_config.vocab_size:
            return None
        return "a built-in model shares one only with another of the same vocabulary size"
    target_tokens = _load_tokens_by_id(target_source.directory)
    draft_tokens = _load_tokens_by_id(draft_source.directory)
    for token_id in sorted(target_tokens.keys() | draft_tokens.keys()):
        draft_token = draft_tokens.get(token_id)
        target_token = target_tokens.get(token_id)
        if draft_token != target_token:
            return (
                f"token {token_id} is {_format_token(draft_token)} in the draft, "
                f"and {_format_token(target_token)} in the model"
            )
    return None


def _load_tokens_by_id(directory: str) -> dict[int, str]:
    vocabulary = load_tokenizer(Path(directory)).get_vocab()
    return {token_id: token for token, token_id in vocabulary.items()}


def _format_token(token: str | None) -> str:
    return "missing" if token is None else repr(token)
