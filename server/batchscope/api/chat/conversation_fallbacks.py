"""Rewrites a conversation for chat templates that reject it or silently drop a part of it."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

# The JSON objects that `apply_chat_template` takes
TemplateMessage = dict[str, Any]
TemplateTool = dict[str, Any]
TemplateToolCall = dict[str, Any]

TOOLS_PROMPT = """You are an assistant that can call these functions:
<tools>
TOOLS
</tools>

If a function can help with the user's question, call it, in exactly this format:
<tool_call>
{"name": "function_name", "arguments": {"argument1": "value1", "argument2": "value2"}}
</tool_call>
If none is needed, answer in plain words."""
# Without this prefix and suffix around its results, a small model repeats the same tool call.
TOOL_RESULT_PREFIX = "The function returned:"
TOOL_RESULTS_SUFFIX = "If that is enough, answer in plain words."
OPPOSITE_ROLE = {"user": "assistant", "assistant": "user"}


def generate_fallback_conversations(
    messages: list[TemplateMessage],
) -> Iterator[list[TemplateMessage]]:
    """Yields `messages`, and then cumulative rewrites of it. No rewrite loses any text."""
    yield messages
    for rewrite in (
        _alternate_roles,
        _shorten_tool_call_ids,
        _wrap_non_object_arguments,
        _split_tool_calls,
        _alternate_roles_around_tool_calls,
        _merge_system_into_user_message,
        _convert_tool_use_to_text,
        _merge_into_transcript,
    ):
        rewritten_messages = rewrite(messages)
        if rewritten_messages != messages:
            messages = rewritten_messages
            yield messages


def sort_tool_results(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Orders tool results like their calls. Most templates omit the ids that link the two."""
    result: list[TemplateMessage] = []
    for is_tool_result, group in itertools.groupby(messages, _is_tool_result):
        calls = result[-1].get("tool_calls", ()) if is_tool_result and result else ()
        index_by_id = {call.get("id"): index for index, call in enumerate(calls)}
        result += sorted(
            group,
            key=lambda message: index_by_id.get(message.get("tool_call_id"), len(index_by_id)),
        )
    return result


def convert_tool_calls_to_text(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Moves each message's tool calls into its content, in the format of `TOOLS_PROMPT`."""
    result = []
    for message in messages:
        call_texts = [
            f"<tool_call>\n{_serialize_function(call)}\n</tool_call>"
            for call in message.get("tool_calls", ())
        ]
        content = _join_texts(message["content"], *call_texts, separator="\n")
        result.append(_remove_tool_calls(message) | {"content": content})
    return result


def convert_tool_results_to_user_messages(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Merges consecutive tool results, and a user message before them, into one user message."""
    result: list[TemplateMessage] = []
    for is_tool_result, group in itertools.groupby(messages, _is_tool_result):
        if not is_tool_result:
            result += group
            continue
        user_text = ""
        if result and result[-1]["role"] == "user":
            user_text = result.pop()["content"]
        tool_texts = [f"{TOOL_RESULT_PREFIX}\n{message['content']}" for message in group]
        content = _join_texts(user_text, *tool_texts, TOOL_RESULTS_SUFFIX)
        result.append({"role": "user", "content": content})
    return result


def add_tools_to_system_message(
    messages: list[TemplateMessage], tools: list[TemplateTool]
) -> list[TemplateMessage]:
    tools_prompt = TOOLS_PROMPT.replace("TOOLS", "\n".join(map(_serialize_function, tools)))
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": tools_prompt}, *messages]
    content = _join_texts(messages[0]["content"], tools_prompt)
    return [messages[0] | {"content": content}, *messages[1:]]


def _serialize_function(tool_or_call: TemplateTool | TemplateToolCall) -> str:
    function = tool_or_call["function"]
    # `type` is moved to the front. If `properties` comes first, as in LangChain's schemas, a small
    # model mistakes that key for an argument.
    if isinstance(schema := function.get("parameters"), dict):
        function = function | {"parameters": {"type": "object"} | schema}
    return json.dumps(function, ensure_ascii=False)


def _alternate_roles(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Produces at most one leading system message, then a user message, and no repeated role."""
    system_messages = list(
        itertools.takewhile(lambda message: message["role"] == "system", messages)
    )
    other_messages = [
        message | {"role": "user"} if message["role"] == "system" else message
        for message in messages[len(system_messages) :]
    ]
    if not other_messages or other_messages[0]["role"] != "user":
        other_messages.insert(0, {"role": "user", "content": ""})

    result: list[TemplateMessage] = []
    for role, group in itertools.groupby(
        system_messages + other_messages, lambda message: message["role"]
    ):
        same_role_messages = list(group)
        if role == "tool" or any("tool_calls" in message for message in same_role_messages[:-1]):
            result += same_role_messages
        else:
            content = _join_texts(*(message["content"] for message in same_role_messages))
            result.append(same_role_messages[-1] | {"content": content})
    return result


def _shorten_tool_call_ids(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Mistral's templates accept only ids of nine letters and digits."""

    def shorten_id(call_id: str | None) -> str:
        return hashlib.sha256(str(call_id).encode()).hexdigest()[:9]

    result = []
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [call | {"id": shorten_id(call.get("id"))} for call in calls]
            message = message | {"tool_calls": calls}
        elif _is_tool_result(message):
            message = message | {"tool_call_id": shorten_id(message.get("tool_call_id"))}
        result.append(message)
    return result


def _wrap_non_object_arguments(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Qwen3.5's template cannot render arguments that are not an object, such as invalid JSON."""

    def wrap_arguments(call: TemplateToolCall) -> TemplateToolCall:
        function = call["function"]
        arguments = function["arguments"]
        if isinstance(arguments, dict):
            return call
        return call | {"function": function | {"arguments": {"arguments": arguments}}}

    result = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(wrap_arguments, message["tool_calls"]))}
        result.append(message)
    return result


def _split_tool_calls(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Makes separate messages of the text and of each call, with each call before its result."""
    result: list[TemplateMessage] = []
    pending_calls: list[TemplateMessage] = []  # a stack of messages whose results may still follow
    for message in messages:
        # A tool result is preceded by the next pending call, and any other message by all of them.
        while pending_calls:
            result.append(pending_calls.pop())
            if _is_tool_result(message):
                break
        calls = message.get("tool_calls", [])
        if message["content"] or not calls:
            result.append(_remove_tool_calls(message))
        if calls:
            pending_calls = [
                message | {"content": "", "tool_calls": [call]} for call in reversed(calls)
            ]
    return result + pending_calls[::-1]


def _alternate_roles_around_tool_calls(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Mistral's templates require user and assistant to alternate, ignoring calls and results."""
    result: list[TemplateMessage] = []
    previous_role = ""
    for index, message in enumerate(messages):
        role = message["role"]
        if role in OPPOSITE_ROLE and "tool_calls" not in message:
            if role == previous_role:
                # These templates list the tools before every message that equals the last user
                # message. The extra key makes each inserted message unique.
                result.append({"role": OPPOSITE_ROLE[role], "content": "OK.", "position": index})
            previous_role = role
        result.append(message)
    return result


def _merge_system_into_user_message(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    if messages[0]["role"] != "system":
        return messages
    system_message, user_message, *other_messages = messages
    content = _join_texts(system_message["content"], user_message["content"])
    return [user_message | {"content": content}, *other_messages]


def _convert_tool_use_to_text(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    messages = convert_tool_calls_to_text(messages)
    messages = convert_tool_results_to_user_messages(messages)
    return _alternate_roles(messages)


def _merge_into_transcript(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Produces a single user message, for templates that render only one message."""
    if len(messages) == 1:
        return messages
    entries = [f"{message['role']}: {message['content']}" for message in messages]
    return [{"role": "user", "content": "\n\n".join(entries)}]


def _is_tool_result(message: TemplateMessage) -> bool:
    return message["role"] == "tool"


def _remove_tool_calls(message: TemplateMessage) -> TemplateMessage:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _join_texts(*texts: str, separator: str = "\n\n") -> str:
    return separator.join(text for text in texts if text)
