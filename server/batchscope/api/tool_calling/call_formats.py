"""The tool-call formats of the model families, and the detection of a chat template's format."""

from typing import NamedTuple

THINK_START_TAG = "<think>"
THINK_END_TAG = "</think>"
TOOL_CALL_START_TAG = "<tool_call>"
TOOL_CALL_END_TAG = "</tool_call>"
MISTRAL_TOOL_CALLS_TAG = "[TOOL_CALLS]"
LLAMA_PYTHON_TAG = "<|python_tag|>"
# Some tokenizers define these as special tokens. The grammar and the parser still see their text.
OUTPUT_MARKER_TOKENS = {
    THINK_START_TAG,
    THINK_END_TAG,
    TOOL_CALL_START_TAG,
    TOOL_CALL_END_TAG,
    MISTRAL_TOOL_CALLS_TAG,
    LLAMA_PYTHON_TAG,
    "[CALL_ID]",
    "[ARGS]",
}


class ToolCallFormat(NamedTuple):
    """The syntax of one model family's tool calls.

    The `*_rule` fields are in llguidance's Lark syntax. In `call_rule`, $name is the tool's name,
    $quoted is that name as a JSON string, and $arguments is a JSON object.
    """

    start_tag: str
    end_tag: str | None  # None if the calls extend to the end of the output
    call_rule: str
    separator_rule: str | None  # between calls; None if the model makes at most one call
    prefix_rule: str = ""  # before the first call
    suffix_rule: str = ""  # after the last call
    is_start_tag_optional: bool = False  # whether output that begins like a call is a call
    has_xml_arguments: bool = False  # one tag for each argument, if the tool's schema allows that


# Qwen2.5 and Qwen3. Also the default, requested in the prompt if the template has none.
HERMES_FORMAT = ToolCallFormat(
    start_tag=TOOL_CALL_START_TAG,
    end_tag=TOOL_CALL_END_TAG,
    call_rule=r'"\n{\"name\": " $quoted ", \"arguments\": " $arguments "}\n</tool_call>"',
    separator_rule=r'"\n<tool_call>"',
)
QWEN_XML_FORMAT = HERMES_FORMAT._replace(has_xml_arguments=True)  # Qwen3.5
LLAMA_FORMAT = ToolCallFormat(
    start_tag=LLAMA_PYTHON_TAG,
    end_tag=None,
    call_rule=r'$quoted ", \"parameters\": " $arguments "}"',
    separator_rule=None,
    is_start_tag_optional=True,
)
MISTRAL_LIST_FORMAT = ToolCallFormat(
    start_tag=MISTRAL_TOOL_CALLS_TAG,
    end_tag=None,
    call_rule=(
        r'"{\"name\": " $quoted ", \"arguments\": " $arguments '
        r'/(, "id": "[a-zA-Z0-9]{9}")?\}/'
    ),
    separator_rule='", "',
    prefix_rule=r"/ ?\[/",
    suffix_rule='"]"',
)
MISTRAL_FORMAT = ToolCallFormat(
    start_tag=MISTRAL_TOOL_CALLS_TAG,
    end_tag=None,
    call_rule=r"$name /(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]/ $arguments",
    separator_rule='"[TOOL_CALLS]"',
)


def detect_tool_call_format(rendered_prompt: str, tool_name: str) -> ToolCallFormat:
    """`rendered_prompt` is the template's output for a conversation that calls `tool_name`."""
    format_by_marker = {
        f"<function={tool_name}>": QWEN_XML_FORMAT,
        MISTRAL_TOOL_CALLS_TAG + tool_name: MISTRAL_FORMAT,
        MISTRAL_TOOL_CALLS_TAG: MISTRAL_LIST_FORMAT,
        TOOL_CALL_START_TAG: HERMES_FORMAT,
        f'{{"name": "{tool_name}", "parameters"': LLAMA_FORMAT,
    }
    for marker, tool_call_format in format_by_marker.items():
        if marker in rendered_prompt:
            return tool_call_format
    return HERMES_FORMAT
