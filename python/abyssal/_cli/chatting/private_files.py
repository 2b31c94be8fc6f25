"""Writes files that hold what a user has said, for that user's eyes only."""

import os
import tempfile
from pathlib import Path


def replace(path: Path, content: bytes) -> None:
    """Whole or not at all. A link stays a link."""
    target = Path(os.path.realpath(path))
    descriptor, temporary = tempfile.mkstemp(prefix=".abyssal-", dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, target)
    except BaseException:
        os.unlink(temporary)
        raise


def create(path: Path) -> None:
    """Empty, unless it exists."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
