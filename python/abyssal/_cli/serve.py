import ipaddress
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from abyssal._cli import flags
from abyssal._cli.flags import UsageError
from abyssal._cli.output import printable
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.replies import model_or_demo
from abyssal._models.files import read_text
from abyssal._models.gguf import GgufFolder
from abyssal._models.loading import DEMO_NAME, load_engine, locate_to_run, model_folder
from abyssal._runtime import process_group
from abyssal._runtime.options import Arguments
from abyssal._server.recipes import KEY_VARIABLE, agent_commands


def serve(
    model: flags.OptionalModel = None,
    *,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(help=f"What clients must send. May be repeated. By default ${KEY_VARIABLE}."),
    ] = None,
    api_key_file: Annotated[
        str | None, Option(metavar="FILE", help="More keys, one on each line.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(
            help="A name that clients may call a server without keys by, or *. May be repeated."
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web site whose pages may call, or *. May be repeated.")
    ] = None,
    model_name: Annotated[str | None, Option(help="What /v1/models calls the model.")] = None,
    max_queue: Annotated[int, Option(min=0, help="Sequences that may wait their turn.")] = 256,
    drain_seconds: Annotated[
        int, Option(min=0, max=86400, help="How long open requests may run after SIGTERM.")
    ] = 25,
    engine: Arguments = flags.REUSING_PREFIXES,
    spread: RankFlags,
) -> None:
    """Serve a chat page, and OpenAI's and Anthropic's APIs.

    Once it is ready, it prints its address and the commands that start coding agents on it.
    Without MODEL, a small demonstration model answers.
    """
    keys = _keys(api_key or [], api_key_file)
    if not host:
        raise UsageError("--host is empty")
    options = spread.start(engine).options()
    process_group.follow_unless_first(options, lambda: locate_to_run(model_or_demo(model), options))

    # Slow to import.
    from abyssal._server import listening, log
    from abyssal._server.access import Access
    from abyssal._server.app import make_app
    from abyssal._server.service import Service

    # A port that is taken should not wait for the model to load.
    with listening.listen(host, port) as listener, log.writing():
        url = listening.url_of(listener)
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        if not keys and not is_loopback:
            print("Anyone who can reach this port can use it: see --api-key.", file=sys.stderr)
        path = locate_to_run(model_or_demo(model), options)
        name = model_name or _name_of(model, path)
        service = Service(
            load_engine(path, options), model_folder(path), name, max_queue, options.ranks
        )
        access = Access(keys, allow_origin or [], [host, *(allow_host or [])], is_loopback)

        def announce() -> None:
            context = service.prompter.max_context
            # In one write, since a script may read the first line and close the pipe.
            sys.stdout.write(_greeting(url, name, context, bool(keys)))
            sys.stdout.flush()
            facts = f"{printable(name)} has a context of {context} tokens"
            log.logger.info("%s. OpenAI's clients take the base URL %s/v1", facts, url)

        app = make_app(service, access)
        listening.Server(app, listener, service, drain_seconds, announce).run_until_signal()


def _greeting(url: str, name: str, context: int, needs_key: bool) -> str:
    note = f", with a key in ${KEY_VARIABLE}" if needs_key else ""
    commands = agent_commands(url, name, context, needs_key).items()
    recipes = (f"\n{agent}{note}:\n  {command}\n" for agent, command in commands)
    return f"Serving at {url}\nTo chat in a browser, open {url}/\n{''.join(recipes)}"


def _keys(given: list[str], file: str | None) -> list[str]:
    """An empty variable or file is a mistake, and must not leave the server open."""
    sources = [("--api-key", key) for key in given]
    if file is not None:
        lines = [line for line in read_text(Path(file)).splitlines() if line.strip()]
        sources += [(f"each key in {file}", line) for line in lines or [""]]
    if not sources and KEY_VARIABLE in os.environ:
        sources = [(KEY_VARIABLE, os.environ[KEY_VARIABLE])]
    keys = [key.strip() for _, key in sources]
    for (source, _), key in zip(sources, keys, strict=True):
        if not key or not key.isascii() or not key.isprintable():
            raise UsageError(f"{source} must be an API key in printable ASCII, and not empty")
    return keys


def _name_of(model: str | None, path: Path) -> str:
    """A hub name as it is, and of a path only the name of the folder or of the GGUF file."""
    if model is None or Path(model).expanduser() != path:
        return model or DEMO_NAME
    folder = model_folder(path)
    return folder.path.name if isinstance(folder, GgufFolder) else folder.resolve().name
