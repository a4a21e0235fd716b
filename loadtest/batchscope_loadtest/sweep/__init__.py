"""Measures a server at several loads, or replays a trace against it."""
