"""E2M1 codes, two to a byte, and E8M0 scales. No device needs a type for either."""

import torch

_HALF_SCALE = 2.0**14


def as_halves(pairs: torch.Tensor) -> torch.Tensor:
    """The values of a block's low nibbles and then of its high ones, as float16."""
    # By products of int32, for the reason that fp8.py gives.
    wide = pairs.int()
    codes = torch.cat((wide * 16, wide), -1)
    # With its sign on top and its other three bits from bit 9 on, a code is a small float16.
    bits = (codes & 0x70).mul_(32).sub_(codes.bitwise_and_(0x80), alpha=256)
    small = bits.to(torch.int16).view(torch.float16)
    return small.mul_(_HALF_SCALE)


def encode_scales(powers: torch.Tensor) -> torch.Tensor:
    return (powers.view(torch.int32) >> 23).to(torch.uint8)


def decode_scales(exponents: torch.Tensor) -> torch.Tensor:
    """The least, 2^-127, is subnormal in float32."""
    return (exponents.int() * 2**23).clamp_(min=1 << 22).view(torch.float32)
