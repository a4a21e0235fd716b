"""`make gpu-report`: verifies and times the CUDA backend, and leaves the results in one directory.

This level uses only the standard library, so that it can report a missing package. Each stage
runs a module of `workers` in a process of its own, so that a CUDA error ends only that stage.
"""
