"""Resolves a model name to its files, and loads their tensors for the decoder."""
