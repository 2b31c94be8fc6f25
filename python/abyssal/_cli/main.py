import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from abyssal import __version__
from abyssal._cli import (
    bench,
    chat,
    check,
    convert,
    downloads,
    evaluate,
    generate,
    info,
    launcher,
    serve,
    spellings,
)
from abyssal._cli.flags import with_flag_groups
from abyssal._cli.output import print_error
from abyssal._errors import Error

_COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate.generate,
    "chat": chat.chat,
    "serve": serve.serve,
    "pull": downloads.pull,
    "list": downloads.list_models,
    "convert": convert.convert,
    "info": info.info,
    "eval": evaluate.evaluate,
    "bench": bench.bench,
    "check": check.check,
}
_INTERRUPTED = 130


def main() -> int:
    """Runs the command line and returns the exit status."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Its warnings would bury our one line.
    launcher.take_seat()
    _prepare_streams()
    return launcher.report(_run())


def _run() -> int:
    try:
        status = _make_app()(sys.argv[1:] or ["--help"], "abyssal", standalone_mode=False)
    except typer.TyperException as error:
        print_error(error.format_message())
        return error.exit_code
    except (Error, OSError) as error:
        print_error(str(error))
        return 1
    except MemoryError:
        print_error("out of memory")
        return 1
    except SystemExit as error:  # From a rank that has followed, or after a broken pipe.
        return int(error.code or 0)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return int(status or 0)


def _prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _make_app() -> typer.Typer:
    app = typer.Typer(
        cls=spellings.Group,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_abyssal)
    for name, command in _COMMANDS.items():
        app.command(name, cls=spellings.Command)(with_flag_groups(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"abyssal {__version__}")
        raise typer.Exit


def _abyssal(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run language models of the DeepSeek family."""
