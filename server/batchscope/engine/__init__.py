"""The step loop, model loading, and the engine process."""
