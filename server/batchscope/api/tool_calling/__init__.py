"""Constrains and parses structured output: JSON, tool calls and reasoning."""
