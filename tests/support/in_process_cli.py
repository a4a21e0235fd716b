"""Runs `batchscope` commands in the test's own process, which avoids the start-up cost."""

import json

from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope.utils.errors import SetupError
from batchscope_client import ClientError

USAGE_ERROR_EXIT_STATUS = 2


def invoke_cli(*arguments):
    """Return the standard output of a command that must succeed. Its exceptions propagate."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def invoke_cli_json(*arguments):
    return json.loads(invoke_cli(*arguments, "--json"))


def get_plan_output(command_line):
    """Return what `plan` prints for the arguments in `command_line`, or its error message."""
    result = CliRunner().invoke(app, ["plan", *command_line.split()])
    if isinstance(result.exception, SetupError | ClientError):
        return str(result.exception)
    assert result.exit_code in (0, USAGE_ERROR_EXIT_STATUS), repr(result.exception)
    return result.output


def get_plan_text(command_line):
    """Return `get_plan_output` with normalized whitespace, which undoes the line wrapping."""
    return " ".join(get_plan_output(command_line).split())


def get_plan_json(command_line):
    return invoke_cli_json("plan", *command_line.split())
