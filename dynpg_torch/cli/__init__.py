"""The `dynpg` command. Nothing heavy is imported until a command runs."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from traceback import extract_tb
from typing import Any

from dynpg_torch.cli.arguments import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit status."""
    arguments = make_parser().parse_args(argv)
    module = "fit" if arguments.command == "fit" else "commands"
    try:
        with warnings.catch_warnings():
            if not arguments.debug:
                warnings.showwarning = _show_warning
            getattr(import_module(f"{__name__}.{module}"), arguments.command)(arguments)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if arguments.debug:
            raise
        print(f"dynpg: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
    # A deprecation is for the author of the code, not for the user of the command.
    if not issubclass(category, DeprecationWarning):
        print(f"dynpg: warning: {' '.join(str(message).split())}", file=sys.stderr)


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, ValueError | OSError):
        return text
    place = extract_tb(error.__traceback__)[-1]
    where = f"{place.filename}, line {place.lineno}"
    return f"{type(error).__name__}: {text} ({where}; --debug shows the traceback)"
