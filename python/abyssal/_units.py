"""Large numbers for people to read."""


def format_bytes(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_count(count: float) -> str:
    return _scaled(count, 1000, ("", "k", "M", "G", "T")).rstrip()


def format_rate(rate: float) -> str:
    """To two digits, and never with an exponent."""
    return f"{float(f'{rate:.2g}'):f}".rstrip("0").rstrip(".")


def _scaled(count: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while count >= base and power < len(units) - 1:
        count /= base
        power += 1
    return f"{count:.{1 if power else 0}f} {units[power]}"
