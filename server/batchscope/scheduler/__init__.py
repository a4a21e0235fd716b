"""Chooses which tokens each step computes, and allocates their KV blocks. Pure Python."""
