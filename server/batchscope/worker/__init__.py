"""Runs steps on the device: the model runner, the sampler, and the start-up checks."""
