"""Writes prompt-cache-vN: entries of the disk cache, for later releases to keep restoring.

Run it once for each new version of the format, with the Python that has abyssal installed.
"""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import checkpoints
import golden
import prompt_caches


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name in prompt_caches.PROMPT_TOKENS:
            prompt_caches.answer(name, checkpoints.build(name).write(Path(scratch, name)), scratch)
        entries = Path(scratch, "abyssal-prompts")
        (entries / "usage").unlink()
        version = int.from_bytes(next(entries.iterdir()).read_bytes()[8:12], "little")
        # Never over an existing one.
        shutil.copytree(entries, golden.FOLDER / f"prompt-cache-v{version}")


if __name__ == "__main__":
    main()
