"""Incrementally splits generated text into reasoning, content and tool calls.

Two instances of transformers' ResponseParser find the regions, independently of token boundaries.
The first extracts reasoning at the start of the output. The remaining text goes to the second,
which extracts tool calls.
"""

import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    load_response_template,
)

from batchscope.api.tool_calling.call_formats import THINK_END_TAG, THINK_START_TAG
from batchscope.api.tool_calling.call_parser import ParsedToolCall, parse_tool_calls
from batchscope.api.tool_calling.grammar_builder import (
    REASONING_START_PATTERN,
    UNTAGGED_CALL_START_PATTERN,
)
from batchscope.api.tool_calling.output_spec import OutputSpec

TAG_WHITESPACE_PATTERN = r"[ \n]{0,8}"  # whitespace next to a tag is removed with the tag
ParserEvent = dict[str, Any]  # from ResponseParser


@dataclass(slots=True)
class ParsedOutput:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ParsedToolCall] = field(default_factory=list)


class OutputParser:
    """Parses the output of one sequence."""

    def __init__(self, output_spec: OutputSpec) -> None:
        self.output_spec = output_spec
        self.reasoning_chunks: list[str] = []  # kept only until other text follows the reasoning
        self.is_after_tool_call = False
        self.pending_whitespace = ""  # follows a tool call, and is content only if text follows
        self.end_tag = output_spec.tool_call_format.end_tag
        if self.end_tag and output_spec.needs_grammar:
            # The grammar puts a newline before the end tag. A JSON string cannot contain a newline,
            # so an end tag inside a string argument does not match.
            self.end_tag = "\n" + self.end_tag
        self.reasoning_parser = _create_reasoning_parser(output_spec)
        self.tool_call_parser = _create_tool_call_parser(output_spec, self.end_tag)

    def parse_delta(self, text: str, finish_reason: str | None) -> ParsedOutput:
        """Consumes new `text`, and returns the parts of the output that are now unambiguous.

        Any `finish_reason` ends the output, and flushes the buffered text.
        """
        output = ParsedOutput()
        if self.reasoning_parser:
            events = self.reasoning_parser.feed(text)
            if finish_reason:
                _, final_events = self.reasoning_parser.finalize()
                events = events + final_events
            output.reasoning = _join_event_text(events, "region")
            self.reasoning_chunks.append(output.reasoning)
            text = _join_event_text(events, "outside")
            if text:  # reasoning can come only at the start
                self.reasoning_parser = None
                self.reasoning_chunks = []

        if not self.tool_call_parser:
            output.content = text
            return output
        for event in self.tool_call_parser.feed(text):
            self._handle_tool_call_event(event, output, matched_end_tag=self.end_tag or "")
        if finish_reason:
            _, final_events = self.tool_call_parser.finalize()
            for event in final_events:
                self._handle_tool_call_event(event, output, matched_end_tag="")

        if finish_reason == "stop" and self.reasoning_chunks and not self.output_spec.needs_grammar:
            # If the output is only reasoning, the model may have made its calls in the reasoning.
            parser = OutputParser(replace(self.output_spec, reasoning_mode="never"))
            reasoning = "".join(self.reasoning_chunks)
            output.tool_calls = parser.parse_delta(reasoning, finish_reason).tool_calls
        return output

    def _handle_tool_call_event(
        self, event: ParserEvent, output: ParsedOutput, matched_end_tag: str
    ) -> None:
        """A region is emitted only when it closes, since only a complete call can be validated."""
        if event["field"] != "region" or event["type"] != "region_close":
            self._add_content(_join_event_text([event], "outside"), output)
            return
        region_text = event["value"]["start"] + event["value"]["body"]
        calls_text = region_text.lstrip().removeprefix(self.output_spec.tool_call_format.start_tag)
        if calls := parse_tool_calls(calls_text, self.output_spec):
            output.tool_calls += calls
            self.is_after_tool_call = True
            self.pending_whitespace = ""
        else:
            self._add_content(region_text + matched_end_tag, output)

    def _add_content(self, text: str, output: ParsedOutput) -> None:
        if self.is_after_tool_call and not text.strip():
            self.pending_whitespace += text
        else:
            output.content += self.pending_whitespace + text
            self.is_after_tool_call = False
            self.pending_whitespace = ""


def _create_reasoning_parser(output_spec: OutputSpec) -> ResponseParser | None:
    if output_spec.reasoning_mode == "never":
        return None
    template = _load_region_template(
        start_pattern=rf"\A{REASONING_START_PATTERN}{TAG_WHITESPACE_PATTERN}",
        end=TAG_WHITESPACE_PATTERN + THINK_END_TAG + TAG_WHITESPACE_PATTERN,
        end_key="close_pattern",
    )
    prefix = THINK_START_TAG if output_spec.reasoning_mode == "open" else ""
    return ResponseParser(template, prefix=prefix)


def _create_tool_call_parser(output_spec: OutputSpec, end_tag: str | None) -> ResponseParser | None:
    if not output_spec.tools:
        return None
    start_pattern = TAG_WHITESPACE_PATTERN + re.escape(output_spec.tool_call_format.start_tag)
    if output_spec.allows_untagged_calls:
        start_pattern = rf"\A{UNTAGGED_CALL_START_PATTERN}"
    elif not output_spec.allows_free_text:
        start_pattern = rf"(\A|\n){start_pattern}"  # so that a tag in a JSON string does not match
    template = _load_region_template(start_pattern=start_pattern, end=end_tag, end_key="close")
    return ResponseParser(template, prefix="")


def _join_event_text(events: list[ParserEvent], field_name: str) -> str:
    return "".join([event.get("text", "") for event in events if event["field"] == field_name])


@functools.cache
def _load_region_template(
    start_pattern: str, end: str | None, end_key: Literal["close", "close_pattern"]
) -> ResponseTemplate:
    """Returns a template that splits text, without stripping any, into "region" and "outside".

    `end` is a literal if `end_key` is "close", and a regex if it is "close_pattern". Without `end`,
    a region extends to the end of the output.
    """
    outside_field = {"content_args": {"strip": False}}
    region_field = {
        "content_args": {"strip": False},
        "open_pattern": f"(?P<start>{start_pattern})",
        "transform": {"start": "{start}", "body": "{content}"},
    }
    if end:
        region_field[end_key] = end
    # `start_anchor` locates the end of the prompt. It is unused, since the parser gets no prompt.
    return load_response_template(
        {"start_anchor": "\0", "fields": {"region": region_field, "outside": outside_field}}
    )
