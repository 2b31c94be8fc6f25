"""The benchmark's model and workloads, and the best speed that a machine could reach on them."""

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

    def __str__(self) -> str:
        return f"{self.phase} {self.tokens}" + (f" at depth {self.depth}" if self.depth else "")


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_second: float
    f32_multiply_adds_per_second: float
    int8_multiply_adds_per_second: float
    q8_multiply_adds_per_second: float

    def tokens_per_second(self, workload: Workload, layers: int, bytes_per_token: int) -> float:
        """One over a token's least time, with attention at the float32 peak.

        Decoding reads every active weight and attends in the absorbed form. Prefill multiplies at
        the int8 peak, expands the cached latents once, and attends in the expanded form.
        """
        heads = layers * HEADS
        attention: float
        if workload.phase == "decode":
            weight_seconds = bytes_per_token / self.read_bytes_per_second
            attention = heads * workload.depth * (2 * LATENT + ROPE)
        else:
            expansion = heads * LATENT * (NOPE + VALUE) * workload.depth / workload.tokens
            products = layer_multiply_adds(layers) + expansion
            weight_seconds = products / self.int8_multiply_adds_per_second
            attention = heads * (workload.depth + workload.tokens / 2) * (NOPE + ROPE + VALUE)
        return 1 / (weight_seconds + attention / self.f32_multiply_adds_per_second)


def layer_multiply_adds(layers: int) -> int:
    """For one token. Prefill runs the output head only once, so that is left out."""
    attention = HIDDEN * (HEADS * (NOPE + ROPE) + LATENT + ROPE + HEADS * VALUE)
    attention += LATENT * HEADS * (NOPE + VALUE)
    moe = HIDDEN * (EXPERTS + 3 * EXPERT_WIDTH * (EXPERTS_PER_TOKEN + SHARED_EXPERTS))
    return layers * attention + 3 * HIDDEN * DENSE_WIDTH + (layers - 1) * moe
