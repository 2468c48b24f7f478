"""Base classes of all commands: help formatting, typed arguments, and errors without tracebacks."""

import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, get_type_hints

import click

from tda.cli.console import print_stderr
from tda.cli.process import OWNS_PROCESS, disable_pandas_in_pyarrow
from tda.encoder.memory import configure_huge_pages
from tda.errors import TdaError

_TERMINATED_STATUS = 128 + signal.SIGTERM


class _Terminated(BaseException):
    """Raised in the main thread on SIGTERM. Like KeyboardInterrupt, it passes every `except Exception`."""


class Command(click.Command):
    """A command that reports expected errors as one line and an exit status."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings = {"help_option_names": ["-h", "--help"], "max_content_width": 120}

    def invoke(self, ctx: click.Context) -> Any:
        configure_huge_pages()
        try:
            with _raise_on_sigterm():
                if ctx.obj is OWNS_PROCESS and not isinstance(self, click.Group):
                    disable_pandas_in_pyarrow()
                return super().invoke(ctx)
        except _Terminated:
            print_stderr("Stopped by SIGTERM. Run the same command to continue.")
            ctx.exit(_TERMINATED_STATUS)
        except BrokenPipeError:
            raise  # standard error is closed, so no message can be printed; click exits silently
        except (TdaError, OSError, MemoryError) as error:
            print_stderr(f"Error: {_format_error(error)}")
            ctx.exit(error.exit_status if isinstance(error, TdaError) else TdaError.exit_status)


class TypedCommand(Command):
    """A command whose callback takes one parameter, `args`, annotated with a dataclass.

    The dataclass must have exactly one field for each click parameter. A mismatch raises TypeError at import.
    """

    def __init__(self, name: str, callback: Callable[[Any], None], **kwargs: Any) -> None:
        args_type = get_type_hints(callback)["args"]
        super().__init__(name, callback=lambda **values: callback(args_type(**values)), **kwargs)
        parameter_names = {parameter.name for parameter in self.params if parameter.expose_value}
        if unmatched := parameter_names ^ {field.name for field in fields(args_type)}:
            raise TypeError(
                f"the parameters of command {name!r} and the fields of {args_type.__name__} differ in: "
                f"{', '.join(sorted(map(str, unmatched)))}"
            )


class CommandGroup(Command, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the command names in workflow order instead of alphabetical order."""
        return list(self.commands)


class LazyCommands(Mapping[str, click.Command]):
    """Commands by name, each imported on first use. `locations` are `module:attribute`, relative to `package`."""

    def __init__(self, package: str, locations: Mapping[str, str]) -> None:
        self._package, self._locations = package, locations

    def __getitem__(self, name: str) -> click.Command:
        return pkgutil.resolve_name(f"{self._package}.{self._locations[name]}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)


def walk_commands(command: click.Command, *names: str) -> Iterator[tuple[tuple[str, ...], click.Command]]:
    """Yield `command` and all its subcommands, each with its command path."""
    yield names, command
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            yield from walk_commands(subcommand, *names, name)


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    """Raise `_Terminated` on the first SIGTERM, so that workers stop and temporary files are deleted."""
    has_received_signal = False

    def handle_signal(*_: object) -> None:
        nonlocal has_received_signal
        has_received_signal = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Ray's blocking calls do not propagate a custom exception, and replace this one with a new instance.
        raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    except KeyboardInterrupt:
        if has_received_signal:
            raise _Terminated from None
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _format_error(error: Exception) -> str:
    """Return the message for `error`. Storage raises its own errors, so an OSError concerns another local file."""
    if isinstance(error, MemoryError):
        return "out of memory. Free some memory, lower --cpus, or use fewer texts."
    if isinstance(error, OSError):
        return f"{str(error).rstrip('.')}. Check the working directory, TMPDIR and their free disk space."
    return str(error)
