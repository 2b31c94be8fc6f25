"""The benchmark's model and workloads."""

from dataclasses import dataclass
from typing import Literal

# DeepSeek-V2-Lite. Its first layer is dense.
SHAPE = "deepseek-v2-lite"
VOCAB = 102400
HIDDEN = 2048
HEADS = 16
LATENT = 512
NOPE = 128
ROPE = 64
VALUE = 128
DENSE_WIDTH = 10944
EXPERT_WIDTH = 1408
EXPERTS = 64
EXPERTS_PER_TOKEN = 6
SHARED_EXPERTS = 2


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
