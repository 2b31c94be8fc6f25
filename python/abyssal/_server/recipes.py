"""The shell commands that start a coding agent on this server."""

import re
import shlex

KEY_VARIABLE = "ABYSSAL_API_KEY"

_PATIENCE_MS = 10 * 3600 * 1000
_ANY_ADDRESS = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


def agent_commands(url: str, name: str, context: int, needs_key: bool) -> dict[str, str]:
    """By agent. They take the key from the environment, since a terminal's text gets shared."""
    for everywhere, here in _ANY_ADDRESS.items():
        url = url.replace(everywhere, here)
    # A request may name any model, so the name can lose what a terminal or TOML would act on.
    name = re.sub(r"[^\w./:@+-]", "_", name, flags=re.ASCII)
    return {
        "Codex": _codex(url, name, context, needs_key),
        "Claude Code": _claude_code(url, name, context, needs_key),
    }


def _codex(url: str, name: str, context: int, needs_key: bool) -> str:
    key = f',env_key="{KEY_VARIABLE}"' if needs_key else ""
    settings = [
        "model_provider=abyssal",
        f'model_providers.abyssal={{name="abyssal",base_url="{url}/v1"{key}}}',
        f'model="{name}"',
        f"model_context_window={context}",
        "web_search=disabled",
    ]
    return " ".join(["codex", *(f"-c {shlex.quote(setting)}" for setting in settings)])


def _claude_code(url: str, name: str, context: int, needs_key: bool) -> str:
    variables = {
        "ANTHROPIC_BASE_URL": shlex.quote(url),
        # The shell stops at an empty one, for which the user's own credentials would be sent.
        "ANTHROPIC_AUTH_TOKEN": f'"${{{KEY_VARIABLE}:?}}"' if needs_key else "any",
        "ANTHROPIC_MODEL": shlex.quote(name),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": context,
        # Despite our pings, it would give up on a prompt after ten minutes.
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _PATIENCE_MS,
        "API_TIMEOUT_MS": _PATIENCE_MS,
    }
    return " ".join([*(f"{variable}={value}" for variable, value in variables.items()), "claude"])
