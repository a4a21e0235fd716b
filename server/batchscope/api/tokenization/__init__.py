"""Converts text to token ids, and generated token ids back to text."""
