"""E4M3 codes, held as int8. Ascend's 910B has no FP8 type, and Gaudi 2's has another range."""

import torch

LARGEST = 448.0
# A code's bits, moved into a float16's, give its value over this.
_SHIFT = 256.0


def decode(codes: torch.Tensor) -> torch.Tensor:
    # The sign fills the two top bits, of which the lower belongs to the exponent.
    bits = (codes.to(torch.int16) << 7) & ~0x4000
    return bits.view(torch.float16).float() * _SHIFT


def encode(values: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest even."""
    values = values.clamp(-LARGEST, LARGEST)
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp(min=2.0**-6) / 8
    bits = ((values / step).round() * step / _SHIFT).half().view(torch.int16)
    return (((bits >> 7) & 0x7F) | ((bits >> 8) & -0x80)).to(torch.int8)
