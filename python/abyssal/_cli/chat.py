import sys
from typing import Annotated

from typer import Option

from abyssal._cli import flags
from abyssal._cli.output import takes_escapes
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.replies import model_or_demo
from abyssal._errors import Error
from abyssal._runtime.options import Arguments


def chat(
    model: flags.OptionalModel = None,
    *,
    template: flags.TemplateFlags,
    markdown: Annotated[bool, Option(help="Lay replies out on a terminal.")] = True,
    history: Annotated[
        bool, Option(envvar="ABYSSAL_HISTORY", help="Keep what you type for the next chat.")
    ] = True,
    sampling: flags.SamplingFlags,
    engine: Arguments = flags.REUSING_PREFIXES,
    spread: RankFlags,
) -> None:
    """Hold a conversation.

    /help lists its commands and keys, and Ctrl-D leaves. From a pipe, each line is a message.
    """
    # Here, so that the other commands start no later.
    from abyssal._cli.chatting import loop
    from abyssal._cli.chatting.session import Session

    engine = spread.start(engine)
    llm = flags.load(model_or_demo(model), engine)
    if not llm.has_chat_template:
        raise Error(f"{model} has no chat template: use `abyssal generate` to continue a text")
    template.warn_if_unheeded(llm)
    shows_markdown = markdown and takes_escapes(sys.stdout)
    session = Session(llm, model, template, sampling, sys.stdin.isatty(), shows_markdown)
    loop.run(session, history)
