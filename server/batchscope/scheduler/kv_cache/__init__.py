"""Allocation of KV cache blocks and linear attention states, and the prefix cache."""
