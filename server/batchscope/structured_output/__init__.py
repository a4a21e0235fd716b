"""Structured output: constrains sampling to a grammar, with llguidance."""
