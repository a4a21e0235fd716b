"""The layout of the CLI package, beyond what import-linter checks, and its settings flags."""

import typer

from batchscope.cli.main import app
from batchscope.settings import SETTING_NAMES
from support.in_process_cli import invoke_cli
from support.servers import REPOSITORY_ROOT

COMMANDS_DIRECTORY = REPOSITORY_ROOT / "server/batchscope/cli/commands"


def test_each_module_in_the_commands_package_is_a_subcommand():
    module_names = {path.stem for path in COMMANDS_DIRECTORY.glob("*.py")} - {"__init__"}
    assert module_names and module_names <= typer.main.get_command(app).commands.keys()


def test_every_setting_is_a_flag_and_is_documented():
    help_text = invoke_cli("serve", "--help")
    documentation = (REPOSITORY_ROOT / "docs/configuration.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in SETTING_NAMES if name != "model"]
    for flag in flags:
        assert flag in help_text and flag in documentation
