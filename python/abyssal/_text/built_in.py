"""Lets a prompt format that is published as code take a template's variables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abyssal._arguments import flag, wrong
from abyssal._errors import Error
from abyssal._models.files import Folder, read_json_object
from abyssal._text import v4_format, v32_format, v41_format
from abyssal._text.config import CONFIG_FILE, read_tokenizer_config
from abyssal._text.dsml import Message
from abyssal._text.tags import BOS, MARKUP

Variables = Mapping[str, Any]
_Render = Callable[[Sequence[Message], Variables, bool, bool], str]


def built_in_format(folder: Folder, template: str) -> Callable[[Variables], str] | None:
    """The model's, if it has one that should be used in place of `template`, which may be empty."""
    config = read_json_object(folder / "config.json")
    # With another vocabulary, as in a model of random weights, the tags would mean nothing.
    if read_tokenizer_config(folder).named.get("bos_token") != BOS:
        return None
    model_type = config.get("model_type")
    if model_type == "deepseek_v32" and not template:
        return functools.partial(_v32, _defaults(folder))
    # The templates in GGUF files imitate these formats, and some lose reasoning, effort or tags.
    if template and MARKUP not in template:
        return None
    if model_type == "deepseek_v4":
        render = functools.partial(v4_format.render, v4_format.release_of(config, template))
        return functools.partial(_v4, render, _defaults(folder))
    if model_type in ("deepseek_v41", "deepseek_v41_text"):
        return functools.partial(_v4, v41_format.render, _defaults(folder))
    return None


def _v32(defaults: Variables, variables: Variables) -> str:
    thinking = _thinks(variables, defaults, usually=False)
    return v32_format.render(variables["messages"], variables["tools"], thinking, _opens(variables))


def _v4(render: _Render, defaults: Variables, variables: Variables) -> str:
    thinking, opens = _thinks(variables, defaults, usually=True), _opens(variables)
    effort = variables.get("reasoning_effort", defaults.get("reasoning_effort"))
    variables = {**variables, "reasoning_effort": effort}
    return render(variables["messages"], variables, thinking, opens)


def _defaults(folder: Folder) -> Variables:
    defaults = read_json_object(folder / CONFIG_FILE).get("chat_template_kwargs") or {}
    if not isinstance(defaults, dict):
        raise Error(f"{folder / CONFIG_FILE}: chat_template_kwargs must be an object")
    return defaults


def _thinks(variables: Variables, defaults: Variables, usually: bool) -> bool:
    if (mode := variables.get("thinking_mode")) is not None:  # DeepSeek's own name for it.
        if not isinstance(mode, str) or mode not in ("thinking", "chat"):
            raise wrong("thinking_mode", '"thinking" or "chat"', mode)
        return mode == "thinking"
    switches = (
        flag(name, given[name])
        for given in (variables, defaults)
        for name in ("thinking", "enable_thinking")
        if given.get(name) is not None
    )
    return next(switches, usually)


def _opens(variables: Variables) -> bool:
    return flag("add_generation_prompt", variables["add_generation_prompt"])
