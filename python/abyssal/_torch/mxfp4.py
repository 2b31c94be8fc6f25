"""E2M1 codes, two to a byte, and E8M0 scales. No device needs a type for either."""

import torch

_HALF_SCALE = 2.0**14


def as_halves(pairs: torch.Tensor) -> torch.Tensor:
    """The values of a block's low nibbles and then of its high ones, as float16."""
    codes = torch.cat((pairs << 4, pairs), -1).view(torch.int8)
    # The sign fills the four top bits. With the other three below it, a code is a small float16.
    small = codes.to(torch.int16).mul_(32).bitwise_and_(~0x71FF).view(torch.float16)
    return small.mul_(_HALF_SCALE)


def encode_scales(powers: torch.Tensor) -> torch.Tensor:
    return (powers.view(torch.int32) >> 23).to(torch.uint8)


def decode_scales(exponents: torch.Tensor) -> torch.Tensor:
    """The least, 2^-127, is subnormal in float32."""
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)
