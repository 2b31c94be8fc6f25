"""/tokenize and /detokenize. They take the fields of vLLM's and of llama.cpp's."""

from typing import Annotated, Any

from pydantic import Field

from abyssal._errors import Error
from abyssal._server.apis.openai_request import ConversationBody, Message
from abyssal._server.bodies import Fields, Items, TokenIds
from abyssal._server.service import MAX_COUNTED_TOKENS, Service


class TokenizeBody(ConversationBody):
    messages: Items[Message] = []  # noqa: RUF012
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Fields):
    tokens: Annotated[TokenIds, Field(max_length=MAX_COUNTED_TOKENS)]


def tokenize(service: Service, body: TokenizeBody) -> dict[str, Any]:
    prompter = service.prompter
    text = body.content if body.prompt is None else body.prompt
    if (text is None) == (not body.messages):
        raise Error("give either prompt or messages")
    if text is None:
        tokens = prompter.render(body.conversation(), MAX_COUNTED_TOKENS).tokens
    else:
        # vLLM adds BOS to a `prompt` by default, and llama.cpp adds none to a `content`.
        given = body.add_special_tokens
        framed = body.prompt is not None if given is None else given
        tokens = prompter.encode(text, MAX_COUNTED_TOKENS, framed)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": prompter.max_context}


def detokenize(service: Service, body: DetokenizeBody) -> dict[str, str]:
    text = service.prompter.decode(body.tokens)
    return {"prompt": text, "content": text}
