"""E4M3 codes, held as int8. Ascend's 910B has no FP8 type, and Gaudi 2's has another range.

Ascend runs shifts, and products of int16, on its slow AI CPU. So bits move by other products.
"""

import torch

LARGEST = 448.0
HALF_SCALE = 256.0


def as_halves(codes: torch.Tensor) -> torch.Tensor:
    """A code's bits, moved into a float16's, give its value over `HALF_SCALE`."""
    # The sign fills the two top bits, of which the lower belongs to the exponent.
    return codes.int().mul_(128).bitwise_and_(~0x4000).to(torch.int16).view(torch.float16)


def decode(codes: torch.Tensor) -> torch.Tensor:
    return as_halves(codes).float() * HALF_SCALE


def encode(values: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest even."""
    values = values.clamp(-LARGEST, LARGEST)
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp(min=2.0**-6) / 8
    bits = ((values.abs() / step).round() * step / HALF_SCALE).half().view(torch.int16)
    sizes = (bits.float() / 128).clamp_(0, 127)  # A NaN must fit too. Its block's scale keeps it.
    return torch.where(values.view(torch.int32) < 0, sizes - 128, sizes).to(torch.int8)
