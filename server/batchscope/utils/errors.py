"""The exception that is shown to users as a message, without a traceback."""


class SetupError(Exception):
    """A problem that the user must fix before a command can run. The message is one line: the
    cause, then the remedy."""
