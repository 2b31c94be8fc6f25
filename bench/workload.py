"""The benchmark's model and workloads."""

from dataclasses import dataclass
from typing import Literal

# Unless a script is told otherwise.
SHAPE = "deepseek-v2-lite"
VOCAB = 102400


@dataclass(frozen=True)
class Workload:
    phase: Literal["prefill", "decode"]
    tokens: int
    depth: int  # Tokens in the cache beforehand.
    batch: int = 1

    def __str__(self) -> str:
        depth = f" at depth {self.depth}" if self.depth else ""
        batch = f", {self.batch} sequences" if self.batch > 1 else ""
        return f"{self.phase} {self.tokens}{depth}{batch}"
