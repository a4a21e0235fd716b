"""Numba kernels. A forward pass is recorded once as an op list, which a thread pool replays."""
