"""Converts a ShareGPT conversation to a request for its first turn, as vLLM's benchmark does."""

import math
from typing import Any

import msgspec

CONVERSATION_FIELDS = ("conversations", "conversation")
USER_ROLES = ("human", "user")
RESPONDER_ROLES = (
    "gpt assistant chatgpt bing bard model function_call observation function tool".split()
)
BYTES_PER_TOKEN = 4


def extract_first_exchange(turns: object) -> tuple[list[dict[str, str]], int | None]:
    """Return the messages before the first response, and that response's estimated token count.

    The message list is empty if `turns` has no user message. Raises `ValueError` for a bad turn.
    """
    messages: list[dict[str, str]] = []
    has_user_message = False
    for raw_turn in msgspec.convert(turns, list[dict[str, Any]]):
        turn = {key.strip().lower(): value for key, value in raw_turn.items()}
        role = turn.get("from", turn.get("role"))
        text = turn.get("value", turn.get("content"))
        if not isinstance(role, str) or not isinstance(text, str):
            raise ValueError('a turn needs text in "from" and in "value"')
        role = role.strip().lower()
        if role not in (*USER_ROLES, "system", *RESPONDER_ROLES):
            raise ValueError(f'a turn is from {role!r:.40}. Give "human", "gpt" or "system"')
        if role in RESPONDER_ROLES:
            if has_user_message:
                response_bytes = len(text.encode(errors="replace"))
                response_tokens = math.ceil(response_bytes / BYTES_PER_TOKEN)
                return messages, response_tokens or None
        elif text.strip():
            if role in USER_ROLES:
                role = "user"
                has_user_message = True
            messages.append({"role": role, "content": text})
    if not has_user_message:
        return [], None
    return messages, None
