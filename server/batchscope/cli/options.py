"""Option types, parsers and decorators that several commands share."""

import functools
import inspect
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from batchscope.settings import SETTING_NAMES, Settings, load_settings

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


# typer calls a command with one keyword argument per flag, so the arguments have no common type.
Command = Callable[..., None]


def expand_dataclass_options(options_class: type) -> Callable[[Command], Command]:
    """Replace a command's only parameter, of type `options_class`, with one flag per field."""

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: object) -> None:
            command(options_class(**arguments))

        parameters = list(inspect.signature(options_class).parameters.values())
        return _set_signature(run_command, parameters)

    return decorate_command


def expand_settings_options(*setting_names: str) -> Callable[[Command], Command]:
    """Replace a command's first parameter, `settings`, with `--config` and one flag per setting.

    The settings are those in `setting_names`, or all of them if `setting_names` is empty.
    """

    def decorate_command(command: Command) -> Command:
        setting_fields = [
            field
            for field in msgspec.structs.fields(Settings)
            if field.name in (setting_names or SETTING_NAMES)
        ]

        @functools.wraps(command)
        def run_command(config: Path | None, **arguments: object) -> None:
            flag_values = {field.name: arguments.pop(field.name) for field in setting_fields}
            if setting_names:
                # Such a command runs the real model, even if a file or variable sets `simulate`.
                flag_values["simulate"] = ""
            command(load_settings(config, **flag_values), **arguments)

        config_option = Annotated[Path | None, typer.Option(help="A TOML file of these settings.")]
        _, *other_parameters = inspect.signature(command).parameters.values()
        parameters = [
            *map(_create_setting_parameter, setting_fields),
            _create_keyword_parameter("config", config_option),
            *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in other_parameters),
        ]
        return _set_signature(run_command, parameters)

    return decorate_command


def _set_signature(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """typer reads a command's flags from its signature and annotations."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _create_setting_parameter(field: msgspec.structs.FieldInfo) -> inspect.Parameter:
    """Flag values stay strings, so that the code that validates environment variables and TOML
    files also validates flags."""
    value_type, *_, metadata = typing.get_args(field.type)
    help_text = metadata.description
    if field.default:
        help_text += f" Default: {field.default}."
    if field.name == "model":
        argument = typer.Argument(help=help_text)
        return _create_keyword_parameter(field.name, Annotated[str | None, argument])

    flag_name = "--" + field.name.replace("_", "-")
    if value_type is bool:
        option = typer.Option(flag_name, help=help_text)
        return _create_keyword_parameter(field.name, Annotated[bool | None, option])
    if typing.get_origin(value_type) is typing.Literal:
        metavar = "|".join(typing.get_args(value_type))
    elif "str" in repr(value_type):
        metavar = "TEXT"
    else:
        metavar = "N"
    option = typer.Option(flag_name, help=help_text, metavar=metavar)
    return _create_keyword_parameter(field.name, Annotated[str | None, option])


def _create_keyword_parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def parse_number_list[Number: (int, float)](
    text: str, flag_name: str, value_type: Callable[[str], Number]
) -> list[Number]:
    """Parse a comma-separated list of positive numbers, or raise typer.BadParameter."""
    try:
        values = [value_type(part) for part in text.split(",") if part.strip()]
    except ValueError:
        values = []
    if not values or not all(0 < value <= 1e9 for value in values):
        raise typer.BadParameter(
            f"{text!r} is not a list of positive numbers like 1,64.", param_hint=flag_name
        )
    return values


def parse_name_list(text: str, flag_name: str, allowed_names: Collection[str] = ()) -> list[str]:
    """Parse a comma-separated list of names, dropping duplicates and preserving order.

    An empty `allowed_names` allows any name. Raises typer.BadParameter for an invalid list.
    """
    stripped_names = (name.strip() for name in text.split(","))
    names = list(dict.fromkeys(name for name in stripped_names if name))
    if not names or (allowed_names and not set(names) <= set(allowed_names)):
        expected = f"of these: {', '.join(allowed_names)}" if allowed_names else "names"
        raise typer.BadParameter(f"{text!r} is not a list {expected}.", param_hint=flag_name)
    return names


def validate_positive(value: float | None) -> float | None:
    if value is not None and not 1e-9 <= value <= 1e9:
        raise typer.BadParameter("must be above 0: from 1e-9 to 1e9.")
    return value


def create_positive_option(help_text: str) -> typer.models.OptionInfo:
    return typer.Option(help=help_text, callback=validate_positive, metavar="N")


TflopsOption = Annotated[
    float | None, create_positive_option("Dense TFLOP/s, in place of the GPU's.")
]
GbpsOption = Annotated[
    float | None, create_positive_option("Memory bandwidth in GB/s, in place of the GPU's.")
]

# Options of the commands that call a server
DEFAULT_SERVER_URL = "http://127.0.0.1:8000"
UsdPerHourOption = Annotated[
    float | None, create_positive_option("What one server costs. Default: an assumed price.")
]
UrlOption = Annotated[
    str,
    typer.Option(
        envvar="BATCHSCOPE_URL", help="Any OpenAI-compatible server, with or without /v1."
    ),
]
ApiKeyOption = Annotated[
    str | None, typer.Option(envvar="BATCHSCOPE_API_KEY", help="The server's API key.")
]
ServedModelOption = Annotated[
    str | None, typer.Option(help="Default: the first that the server lists.")
]
