"""E4M3 codes, held as int8. Ascend's 910B has no FP8 type, and Gaudi 2's has another range."""

import torch

LARGEST = 448.0
HALF_SCALE = 256.0


def as_halves(codes: torch.Tensor) -> torch.Tensor:
    """A code's bits, moved into a float16's, give its value over `HALF_SCALE`."""
    # The sign fills the two top bits, of which the lower belongs to the exponent.
    return codes.to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16)


def decode(codes: torch.Tensor) -> torch.Tensor:
    return as_halves(codes).float() * HALF_SCALE


def encode(values: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest even."""
    values = values.clamp(-LARGEST, LARGEST)
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp(min=2.0**-6) / 8
    bits = ((values / step).round() * step / HALF_SCALE).half().view(torch.int16)
    return (((bits >> 7) & 0x7F) | ((bits >> 8) & -0x80)).to(torch.int8)
