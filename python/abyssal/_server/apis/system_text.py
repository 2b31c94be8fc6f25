import re

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


def without_billing_line(text: str) -> str:
    """Claude Code starts its system text with a line that changes, which defeats prefix reuse."""
    return _BILLING_LINE.sub("", text)
