"""A small client for OpenAI-compatible servers that times every token."""


class ClientError(Exception):
    """An expected failure, whose one-line message is shown to the user without a traceback."""
