import ipaddress
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from abyssal import _ranks
from abyssal._cli import flags
from abyssal._cli.flags import UsageError
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.replies import model_or_demo
from abyssal._gguf import GgufFolder
from abyssal._loading import DEMO_NAME, load_engine, locate_to_run, model_folder


def serve(
    model: flags.OptionalModel = None,
    *,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="ABYSSAL_API_KEY", help="What clients must send.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web site whose pages may call, or *. May be repeated.")
    ] = None,
    model_name: Annotated[str | None, Option(help="What /v1/models calls the model.")] = None,
    max_queue: Annotated[int, Option(min=0, help="Sequences that may wait their turn.")] = 256,
    drain_seconds: Annotated[
        int, Option(min=0, max=86400, help="How long open requests may run after SIGTERM.")
    ] = 25,
    engine: flags.EngineFlags,
    spread: RankFlags,
) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP.

    Prints its address once it is ready. Without MODEL, a small demonstration model answers.
    """
    if api_key is not None:
        api_key = api_key.strip()
        if not api_key or not api_key.isascii() or not api_key.isprintable():
            raise UsageError("the API key must be printable ASCII, and not empty")
    if not host:
        raise UsageError("--host is empty")
    options = engine.reusing_prefixes().options(**spread.start(engine))
    _ranks.follow_unless_first(options, lambda: locate_to_run(model_or_demo(model), options))

    # Slow to import.
    from abyssal._server import listening
    from abyssal._server.app import make_app
    from abyssal._server.service import Service

    # A port that is taken should not wait for the model to load.
    with listening.listen(host, port) as listener:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            print("Anyone who can reach this port can use it: see --api-key.", file=sys.stderr)
        path = locate_to_run(model_or_demo(model), options)
        name = model_name or _name_of(model, path)
        service = Service(
            load_engine(path, options), model_folder(path), name, max_queue, options.ranks
        )
        listening.run(
            make_app(service, api_key, allow_origin or []),
            listener,
            service.pump,
            drain_seconds,
            on_ready=lambda: print(f"Serving at {listening.url_of(listener)}", flush=True),
        )


def _name_of(model: str | None, path: Path) -> str:
    """A hub name as it is, and of a path only the name of the folder or of the GGUF file."""
    if model is None or Path(model).expanduser() != path:
        return model or DEMO_NAME
    folder = model_folder(path)
    return folder.path.name if isinstance(folder, GgufFolder) else folder.resolve().name
