"""Reads a prompt file: JSON Lines, a JSON array, CSV, ShareGPT or an OpenAI batch file."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from batchscope_client import ClientError
from batchscope_loadtest.workloads import columns, sharegpt
from batchscope_loadtest.workloads.records import RecordReader, normalize_column_name

# The names for the output length in OpenAI, vLLM, SGLang, guidellm and transformers
OUTPUT_LENGTH_FIELDS = (
    "max_tokens max_completion_tokens max_output_tokens max_new_tokens output_tokens output_len "
    "output_length output_tokens_count"
).split()
# Sent unchanged. Datasets have many other columns, which strict servers would reject.
PASSTHROUGH_FIELDS = (
    "temperature top_k top_p min_p seed n stop stop_token_ids min_tokens ignore_eos logit_bias "
    "presence_penalty frequency_penalty repetition_penalty logprobs top_logprobs echo suffix "
    "tools tool_choice parallel_tool_calls functions function_call response_format "
    "structured_outputs reasoning_effort enable_thinking chat_template_kwargs cache_salt "
    "add_special_tokens priority"
).split()
PROMPT_FIELDS = ("prompt", "messages", *sharegpt.CONVERSATION_FIELDS)
FIELDS_BY_NORMALIZED_NAME = {
    normalize_column_name(name): name
    for name in (*PROMPT_FIELDS, *OUTPUT_LENGTH_FIELDS, *PASSTHROUGH_FIELDS)
}
# CSV columns whose cells are always strings
TEXT_COLUMNS = ("prompt", "suffix", "cache_salt", "reasoning_effort")
# CSV columns whose cells are strings, unless they contain a JSON array or object
TEXT_OR_JSON_COLUMNS = ("stop", "tool_choice", "function_call")
PROMPT_FORMAT_HINT = (
    'Give JSON Lines like {"prompt": "Hi"}, CSV with a column called prompt, ShareGPT '
    "conversations, or an OpenAI batch file."
)
FIRST_QUESTION_NOTE = "conversations send their first question"
RECORDED_LENGTHS_NOTE = (
    "replies are asked to be as long as the recorded ones, taken at "
    f"{sharegpt.BYTES_PER_TOKEN} bytes a token, unless you give --output-tokens"
)
NO_QUESTION_NOTE = "conversations have no question, and are left out"
NotEmpty = msgspec.Meta(min_length=1)


class PromptMessage(msgspec.Struct):
    """The validation schema of a chat message."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Any] | msgspec.UnsetType | None = msgspec.UNSET

    def __post_init__(self) -> None:
        if self.content is msgspec.UNSET and self.role != "assistant":
            raise ValueError('a message needs "content"')


class PromptRecord(msgspec.Struct):
    """The validation schema of a record's prompt fields."""

    prompt: Annotated[str, NotEmpty] | Annotated[list[int], NotEmpty] | None = None
    messages: Annotated[list[PromptMessage], NotEmpty] | None = None


def read_prompts(
    path: Path,
    use_recorded_lengths: bool = True,
    on_note: Callable[[str], object] = lambda note: None,
) -> list[dict[str, Any]]:
    """Return each record's fields, with any of `OUTPUT_LENGTH_FIELDS` renamed to `max_tokens`.

    With `use_recorded_lengths`, a ShareGPT conversation's recorded response sets `max_tokens`.
    Raises `ClientError` for an invalid file.
    """
    record_reader = RecordReader(
        path,
        is_header=lambda column_names: any(name in PROMPT_FIELDS for name in column_names),
        format_hint=PROMPT_FORMAT_HINT,
    )
    prompts: list[dict[str, Any]] = []
    note_counts: Counter[str] = Counter()
    for record_number, record in record_reader:
        is_csv = bool(record_reader.separator)
        try:
            if is_csv:
                record = _convert_csv_row(record_reader, record_number, record)
            fields = _extract_fields(record)
            recorded_output_tokens = None
            if _is_conversation(fields):
                fields, recorded_output_tokens = _convert_conversation(fields)
                if not fields["messages"]:
                    note_counts[NO_QUESTION_NOTE] += 1
                    continue
                note_counts[FIRST_QUESTION_NOTE] += 1
            _validate_prompt(fields)
            _normalize_output_length(fields)
            if is_csv and _is_totals_row(fields, prompts):
                raise ValueError("this is a row of totals, not a prompt. Remove it")
            if recorded_output_tokens and use_recorded_lengths and "max_tokens" not in fields:
                fields["max_tokens"] = recorded_output_tokens
                note_counts[RECORDED_LENGTHS_NOTE] += 1
            prompts.append(fields)
        except (ValueError, RecursionError) as error:
            raise record_reader.make_error(record_number, error) from None
    if not prompts:
        raise ClientError(f"{path} holds no prompts. {PROMPT_FORMAT_HINT}")
    for note, record_count in note_counts.items():
        on_note(f"In {path}, {note} ({record_count:,}).")
    return prompts


def is_request_field(name: str) -> bool:
    return name in ("prompt", "messages", "max_tokens", *PASSTHROUGH_FIELDS)


def _convert_csv_row(
    record_reader: RecordReader, record_number: int, row: dict[str, str]
) -> dict[str, Any]:
    """Convert a CSV `row` to the equivalent JSON record."""

    def parse_cell(field_name: str, cell: str) -> object:
        is_array_or_object = cell.lstrip().startswith(("[", "{"))
        if field_name in TEXT_COLUMNS:
            return cell
        if field_name in TEXT_OR_JSON_COLUMNS and not is_array_or_object:
            return cell
        if field_name in OUTPUT_LENGTH_FIELDS and not (cell.isascii() and cell.isdecimal()):
            column = columns.make_count_column(record_reader, field_name)
            column.add_cells([cell], [record_number])
            return int(column.resolve_values()[0])
        # A spreadsheet may write a scalar as TRUE, or with a decimal comma.
        json_text = cell if is_array_or_object else cell.lower().replace(",", ".")
        try:
            return json.loads(json_text)
        except json.JSONDecodeError:
            raise ValueError(
                f"{field_name} is {cell!r:.60}. Give a number, true, false or JSON"
            ) from None

    fields = {}
    for header, cell in row.items():
        if field_name := FIELDS_BY_NORMALIZED_NAME.get(normalize_column_name(header)):
            fields[field_name] = parse_cell(field_name, cell) if cell.strip() else None
        elif cell.strip():
            fields[header] = cell
    return fields


def _is_totals_row(fields: dict[str, Any], previous_prompts: list[dict[str, Any]]) -> bool:
    """Whether `fields` is a spreadsheet's "Total" row, which sums the previous output lengths."""
    if fields.get("prompt", "").strip(" :").lower() not in ("total", "sum"):
        return False
    total_max_tokens = sum(prompt.get("max_tokens", 0) for prompt in previous_prompts)
    return fields.get("max_tokens") == total_max_tokens


def _extract_fields(record: object) -> dict[str, Any]:
    """Return the non-null fields of `record`. A record that is not an object is a bare prompt."""
    if not isinstance(record, dict):
        record = {"prompt": record}
    fields = _normalize_case(record)
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch file
        body = _normalize_case(fields.pop("body"))
        fields |= body
    return {name: value for name, value in fields.items() if value is not None}


def _is_conversation(fields: dict[str, Any]) -> bool:
    if "prompt" in fields or "messages" in fields:
        return False
    return any(name in fields for name in sharegpt.CONVERSATION_FIELDS)


def _convert_conversation(fields: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
    """Replace a ShareGPT conversation with `messages`. Also return the recorded output length."""
    turns_field = next(name for name in sharegpt.CONVERSATION_FIELDS if name in fields)
    messages, recorded_output_tokens = sharegpt.extract_first_exchange(fields.pop(turns_field))
    # LLaMA-Factory's files have `system` and `tools` beside the turns.
    if isinstance(fields.get("system"), str):
        system_prompt = fields.pop("system")
        if system_prompt and messages:
            messages.insert(0, {"role": "system", "content": system_prompt})
    if isinstance(fields.get("tools"), str):  # not in OpenAI's format, so renamed and not sent
        fields["tools, as text"] = fields.pop("tools")
    return fields | {"messages": messages}, recorded_output_tokens


def _validate_prompt(fields: dict[str, Any]) -> None:
    """Raise `ValueError` unless `fields` has exactly one valid `prompt` or `messages`."""
    prompt_record = msgspec.convert(fields, PromptRecord)
    if (prompt_record.prompt is None) == (prompt_record.messages is None):
        field_names = ", ".join(map(json.dumps, fields)) or "nothing"
        raise ValueError(f'needs either "prompt" or "messages", but has {field_names}')


def _normalize_output_length(fields: dict[str, Any]) -> None:
    """Replace the `OUTPUT_LENGTH_FIELDS` in `fields`, which must agree, with `max_tokens`."""
    lengths_by_field = {
        name: _parse_output_length(name, fields.pop(name))
        for name in OUTPUT_LENGTH_FIELDS
        if name in fields
    }
    distinct_lengths = set(lengths_by_field.values())
    if len(distinct_lengths) > 1:
        raise ValueError(f"{' and '.join(lengths_by_field)} give different lengths. Keep one")
    if distinct_lengths:
        fields["max_tokens"] = distinct_lengths.pop()


def _parse_output_length(field_name: str, value: object) -> int:
    try:
        return msgspec.convert(value, Annotated[int, msgspec.Meta(ge=1)], strict=False)
    except msgspec.ValidationError:
        raise ValueError(
            f"{field_name} is {json.dumps(value)}. Give a whole number above 0"
        ) from None


def _normalize_case(json_object: dict[str, Any]) -> dict[str, Any]:
    """Lowercase and strip the keys and the `role` of `json_object`, and of its `messages`."""
    normalized = {key.strip().lower(): value for key, value in json_object.items()}
    if isinstance(normalized.get("role"), str):
        normalized["role"] = normalized["role"].strip().lower()
    if isinstance(normalized.get("messages"), list):
        normalized["messages"] = [
            _normalize_case(message) if isinstance(message, dict) else message
            for message in normalized["messages"]
        ]
    return normalized
