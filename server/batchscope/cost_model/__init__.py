"""The cost of an engine step, computed from the model config. Nothing here imports torch."""
