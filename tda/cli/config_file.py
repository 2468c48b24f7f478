"""Load option defaults from the TOML file of --settings."""

import tomllib
from pathlib import Path
from typing import Any

import click

from tda.cli.command import walk_commands


def load_settings_file(context: click.Context, _parameter: click.Parameter, path: str | None) -> None:
    """Set the command's defaults from the TOML file `path`. The command line overrides them.

    A top-level key applies to every command with that option. A table applies to the command that it names.
    """
    from tda.cli import main

    if path is None:
        return
    try:
        table = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise click.BadParameter(f"cannot read {path}: {error.strerror}. Pass a local file.") from error
    except ValueError as error:
        raise click.BadParameter(f"{path} is not TOML in UTF-8: {error}.") from error
    commands = dict(walk_commands(main))
    _validate_table(table, (), commands, path)

    # A job script runs its command without the parent groups, so the context lacks the command path.
    [names] = (names for names, command in commands.items() if command is context.command)
    settings = _get_option_values(table)
    for name in names:
        table = table[name] if isinstance(table.get(name), dict) else {}
        settings |= _get_option_values(table)
    context.default_map = {}
    for key, parameter in _get_parameters_by_key(context.command).items():
        if key in settings:
            values = list(map(str, settings[key] if isinstance(settings[key], list) else [settings[key]]))
            is_multiple = parameter.multiple or parameter.nargs < 0
            context.default_map[parameter.name] = values if is_multiple else ",".join(values)


def _get_option_values(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in table.items() if not isinstance(value, dict)}


def _get_parameters_by_key(command: click.Command) -> dict[str, Any]:
    """Return the parameters that a file can set: all but eager actions, such as --settings and --version."""
    return {
        parameter.opts[0].lstrip("-"): parameter
        for parameter in command.params
        if parameter.expose_value or not parameter.is_eager
    }


def _validate_table(
    table: dict[str, Any], names: tuple[str, ...], commands: dict[tuple[str, ...], click.Command], path: str
) -> None:
    """Reject unknown commands and options in `table`, the table of the command path `names`, and in its subtables."""
    if names not in commands:
        tables = ", ".join(".".join(command_path) for command_path in commands if command_path)
        raise click.BadParameter(f"[{'.'.join(names)}] in {path} is not a command. Valid commands: {tables}.")
    valid_keys = sorted(
        {key for _, command in walk_commands(commands[names]) for key in _get_parameters_by_key(command)}
    )
    if unknown := [key for key in _get_option_values(table) if key not in valid_keys]:
        location = f"[{'.'.join(names)}] of {path}" if names else path
        raise click.BadParameter(
            f'"{unknown[0]}" in {location} is not an option. Valid options: {", ".join(valid_keys)}.'
        )
    for name, subtable in table.items():
        if isinstance(subtable, dict):
            _validate_table(subtable, (*names, name), commands, path)
