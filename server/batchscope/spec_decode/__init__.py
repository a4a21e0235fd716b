"""Speculative decoding: proposers of draft tokens, and the policy that sets draft lengths."""
