from abyssal._errors import Error


def stand_in(kind: str, is_result: bool) -> str:
    """For content that is not text. An agent cannot take back a tool's result, so that passes."""
    if not is_result:
        raise Error(f"the model reads only text, and cannot take this block of type {kind[:64]}")
    return f"[{kind[:64]} left out: the model reads only text]"
