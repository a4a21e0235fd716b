"""Runs an OpenAI batch file against a server."""
