class Error(Exception):
    """What bad input raises: one line that names the cause. The `LLM` is still usable after it."""

    __module__ = "abyssal"  # Tracebacks then show the public name.
