"""Converts a conversation to token ids with the model's own chat template.

Only the template can produce a special token. If a request contains the string of a special token,
that string is tokenized as plain text. To achieve this, such strings are escaped before rendering,
and unescaped when the rendered prompt is tokenized.

Tags such as Qwen's <tool_call> are ordinary added tokens, which a message may use. In tool
definitions, calls and results, tags are plain text too. Special tokens and tags together are the
"protected" tokens.
"""

import functools
import inspect
import logging
import re
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import tokenizers

from batchscope.api.chat.conversation import ChatMessageParam, ChatTemplateOptions
from batchscope.api.chat.conversation_fallbacks import (
    TemplateMessage,
    TemplateTool,
    add_tools_to_system_message,
    convert_tool_calls_to_text,
    convert_tool_results_to_user_messages,
    generate_fallback_conversations,
    sort_tool_results,
)
from batchscope.api.chat.special_token_escaping import (
    SpecialTokenEscaper,
    escape_as_hex,
    unescape_hex,
)
from batchscope.api.http.errors import ApiError
from batchscope.api.tokenization.tokenizer import Tokenizer, encode_with_limit
from batchscope.api.tool_calling.call_formats import (
    THINK_END_TAG,
    THINK_START_TAG,
    ToolCallFormat,
    detect_tool_call_format,
)
from batchscope.api.tool_calling.output_spec import ReasoningMode

# The names that transformers' renderer defines, in addition to its parameters and special tokens
BUILT_IN_TEMPLATE_NAMES = (
    "self messages conversations raise_exception strftime_now namespace range dict".split()
)
TAG_PATTERN = re.compile(r"<.+>|\[.+\]")


class RenderedPrompt(NamedTuple):
    token_ids: list[int]
    reasoning_mode: ReasoningMode


class AliasedTokenizer(NamedTuple):
    """A tokenizer copy that reads protected tokens as text, and knows each by a secret alias."""

    backend_tokenizer: tokenizers.Tokenizer
    alias_prefix: str  # a token's alias is `escape_as_hex(token, alias_prefix)`
    token_id_by_alias_id: dict[int, int]


class ChatTemplate:
    """Renders conversations, and detects the template's features by rendering probe messages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.hf_tokenizer = tokenizer.hf_tokenizer
        added_tokens = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        tag_tokens = {
            token_id: token
            for token_id, token in added_tokens.items()
            if TAG_PATTERN.fullmatch(token.content)
        }
        self.protected_tokens = tokenizer.special_tokens | tag_tokens
        self.special_token_escaper = SpecialTokenEscaper(
            token.content for token in tokenizer.special_tokens.values()
        )
        self.protected_token_escaper = SpecialTokenEscaper(
            token.content for token in self.protected_tokens.values()
        )
        has_think_token = any(token.content == THINK_START_TAG for token in tag_tokens.values())
        self.supports_reasoning = has_think_token or "think>" in str(
            self.hf_tokenizer.chat_template
        )
        self.reserved_variable_names = {
            *BUILT_IN_TEMPLATE_NAMES,
            *inspect.signature(self.hf_tokenizer.apply_chat_template).parameters,
            *self.hf_tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
            *self.hf_tokenizer.special_tokens_map,
        }
        self.get_rendered_tool_features = functools.cache(self._detect_rendered_tool_features)
        self.end_of_turn_token_ids = self._detect_end_of_turn_token_ids()
        self.syntax_error_message = self._find_syntax_error()
        if self.syntax_error_message:
            logging.warning("Only /v1/completions will work: %s", self.syntax_error_message)

    def encode_messages(
        self, messages: Sequence[ChatMessageParam], options: ChatTemplateOptions, max_tokens: int
    ) -> list[int]:
        return self.render_prompt(messages, options, max_tokens).token_ids

    def render_prompt(
        self, messages: Sequence[ChatMessageParam], options: ChatTemplateOptions, max_tokens: int
    ) -> RenderedPrompt:
        """Applies the template and tokenizes the result. Raises ApiError if either step fails.

        `max_tokens` only bounds the tokenizer's work. The caller checks the prompt's length.
        """
        if not self.hf_tokenizer.chat_template:
            raise ApiError("this model has no chat template. Use /v1/completions.", "messages")
        if self.syntax_error_message:
            raise ApiError(f"Chat cannot work: {self.syntax_error_message}")
        variables = options.get_template_variables()
        if reserved_names := variables.keys() & self.reserved_variable_names:
            raise ApiError("is set by the server.", f"chat_template_kwargs.{min(reserved_names)}")

        template_messages = [message.to_template_dict() for message in messages]
        tools = options.get_available_tools()
        escape_prefix = secrets.token_hex(16)  # random, so that a client cannot forge an escape
        try:
            text = self._render_escaped(template_messages, tools, variables, escape_prefix)
        except Exception as error:  # the template comes from the checkpoint, and may raise anything
            raise ApiError(f"the model's chat template rejects them: {error}", "messages") from None

        reasoning_mode: ReasoningMode = "optional" if self.supports_reasoning else "never"
        if self.supports_reasoning and text.rstrip().endswith(THINK_START_TAG):
            reasoning_mode = "open"
            if options.is_thinking_disabled:  # this template ignores `enable_thinking`
                text += f"\n{THINK_END_TAG}\n\n"
        if text.rstrip().endswith(THINK_END_TAG):
            reasoning_mode = "never"

        token_ids = self._encode_escaped_text(text, escape_prefix, max_tokens)
        self.tokenizer.validate_token_ids(token_ids, "messages")
        return RenderedPrompt(token_ids, reasoning_mode)

    @functools.cached_property
    def tool_call_format(self) -> ToolCallFormat:
        """The template's own format, or the default format if the template renders no tools."""
        probe_text = ""
        if "tools" in self.get_rendered_tool_features(True):
            probe_text = self._render_tool_probes(with_tools=True)
        return detect_tool_call_format(probe_text, tool_name="PROBE_calls")

    # Rendering

    def _apply_template(
        self, messages: list[TemplateMessage], tools: list[TemplateTool], variables: dict[str, Any]
    ) -> str:
        return self.hf_tokenizer.apply_chat_template(
            messages, tools or None, tokenize=False, add_generation_prompt=True, **variables
        )

    def _render_escaped(
        self,
        messages: list[TemplateMessage],
        tools: list[TemplateTool],
        variables: dict[str, Any],
        escape_prefix: str,
    ) -> str:
        """Returns the prompt text, in which the token strings from the client are escaped."""
        messages = [self._escape_tool_fields(message, escape_prefix) for message in messages]
        tools = self.protected_token_escaper.escape_tokens(tools, escape_prefix)
        messages = self._adapt_conversation(messages, tools, variables)
        messages, tools, variables = self.special_token_escaper.escape_tokens(
            [messages, tools, variables], escape_prefix
        )
        return self._apply_template(messages, tools, variables)

    def _escape_tool_fields(self, message: TemplateMessage, escape_prefix: str) -> TemplateMessage:
        """Escapes the protected tokens in a tool result, or in a message's tool calls."""
        keys = message.keys() if message["role"] == "tool" else message.keys() & {"tool_calls"}
        return message | {
            key: self.protected_token_escaper.escape_tokens(message[key], escape_prefix)
            for key in keys
        }

    def _adapt_conversation(
        self, messages: list[TemplateMessage], tools: list[TemplateTool], variables: dict[str, Any]
    ) -> list[TemplateMessage]:
        """Returns the smallest rewrite of `messages` that the template renders completely."""
        features = self.get_rendered_tool_features(bool(tools))
        messages = sort_tool_results(messages)
        if "calls" not in features:
            messages = convert_tool_calls_to_text(messages)
        # A template that renders only results does not know the tool role: it renders any role.
        if "results" not in features or features == {"results"}:
            messages = convert_tool_results_to_user_messages(messages)
        if tools and "tools" not in features:
            messages = add_tools_to_system_message(messages, tools)
        for candidate in generate_fallback_conversations(messages):
            if self._can_render_completely(candidate, tools, variables):
                return candidate
        return messages

    def _can_render_completely(
        self, messages: list[TemplateMessage], tools: list[TemplateTool], variables: dict[str, Any]
    ) -> bool:
        """Whether the template accepts `messages`, and outputs every text and tool call in them.

        Each text and call is replaced by a unique marker, since a template may trim or escape text.
        """
        nonce = secrets.token_hex(4)
        markers: list[str] = []

        def create_marker() -> str:
            markers.append(f"m{nonce}x{len(markers)}x")
            return markers[-1]

        def mark_message(message: TemplateMessage) -> TemplateMessage:
            marked_message = dict(message)
            if calls := message.get("tool_calls"):
                marked_message["tool_calls"] = [
                    call | {"function": call["function"] | {"name": create_marker()}}
                    for call in calls
                ]
            if message["content"]:
                marked_message["content"] = create_marker()
            return marked_message

        try:
            text = self._apply_template(list(map(mark_message, messages)), tools, variables)
        except Exception:
            return False
        return set(re.findall(rf"m{nonce}x\d+x", text)).issuperset(markers)

    # Tokenizing

    def _encode_escaped_text(self, text: str, escape_prefix: str, max_tokens: int) -> list[int]:
        """Tokenizes `text` so that only unescaped token strings become protected tokens."""
        if escape_prefix not in text:
            return self.tokenizer.encode_text(text, max_tokens, request_field="messages")
        aliased = self._aliased_tokenizer
        text = self.protected_token_escaper.pattern.sub(
            lambda match: escape_as_hex(match[0], aliased.alias_prefix), text
        )
        text = unescape_hex(text, escape_prefix)
        token_ids = encode_with_limit(
            aliased.backend_tokenizer, text, max_tokens, request_field="messages"
        )
        return [aliased.token_id_by_alias_id.get(token_id, token_id) for token_id in token_ids]

    @functools.cached_property
    def _aliased_tokenizer(self) -> AliasedTokenizer:
        protected_tokens = self.protected_tokens
        backend_tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        # `encode_special_tokens` makes the tokenizer read special tokens as plain text. The tags
        # are marked as special so that it applies to them too.
        backend_tokenizer.add_special_tokens(
            [token.content for token in protected_tokens.values() if not token.special]
        )
        backend_tokenizer.encode_special_tokens = True

        alias_prefix = secrets.token_hex(8)
        token_id_by_alias = {
            escape_as_hex(token.content, alias_prefix): token_id
            for token_id, token in protected_tokens.items()
        }
        backend_tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for alias, token in zip(token_id_by_alias, protected_tokens.values())
            ]
        )
        vocabulary = backend_tokenizer.get_vocab()
        token_id_by_alias_id = {
            vocabulary[alias]: token_id for alias, token_id in token_id_by_alias.items()
        }
        return AliasedTokenizer(backend_tokenizer, alias_prefix, token_id_by_alias_id)

    # Probing the template

    def _render_probe(self, messages: list[TemplateMessage], tools: list[TemplateTool]) -> str:
        """Renders `messages` after a user message. Returns "" if the template raises an error."""
        messages = [{"role": "user", "content": "Hi"}, *messages]
        try:
            return self._apply_template(messages, tools, variables={})
        except Exception:
            return ""

    def _detect_end_of_turn_token_ids(self) -> set[int]:
        """Finds the special token after an assistant message, which may not be listed as EOS."""
        messages = [{"role": "assistant", "content": "PROBE"}, {"role": "user", "content": "Hi"}]
        following_text = self._render_probe(messages, tools=[]).partition("PROBE")[2].lstrip()
        match = self.special_token_escaper.pattern.match(following_text)
        if not match:
            return set()
        token_id = self.tokenizer.backend_tokenizer.token_to_id(match[0])
        return {token_id} if token_id < self.tokenizer.vocab_size else set()

    def _detect_rendered_tool_features(self, with_tools: bool) -> set[str]:
        """Returns which of "tools", "calls" and "results" the template renders.

        Many templates drop some of these without an error.
        """
        return set(re.findall("PROBE_(tools|calls|results)", self._render_tool_probes(with_tools)))

    def _render_tool_probes(self, with_tools: bool) -> str:
        """Concatenates three prompts: one without a call, one with a call, one with its result."""
        function = {"name": "PROBE_tools", "description": "", "parameters": {"properties": {}}}
        tools = [{"type": "function", "function": function}] if with_tools else []
        function_call = {"name": "PROBE_calls", "arguments": {}}
        tool_calls = [{"id": "123456789", "type": "function", "function": function_call}]
        messages: list[TemplateMessage] = [
            {"role": "assistant", "content": "", "tool_calls": tool_calls},
            {"role": "tool", "content": "PROBE_results", "tool_call_id": "123456789", "name": "f"},
        ]
        return "".join(self._render_probe(messages[:length], tools) for length in range(3))

    def _find_syntax_error(self) -> str | None:
        try:
            self._apply_template([{"role": "user", "content": "Hi"}], tools=[], variables={})
        except jinja2.TemplateSyntaxError as error:
            return (
                f"this model's chat template has a syntax error in line {error.lineno}: "
                f"{error.message}. Fix its chat_template.jinja or tokenizer_config.json."
            )
        except Exception:
            pass  # any other error may be specific to this conversation
        return None
