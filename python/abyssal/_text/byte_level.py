"""Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - {*_PRINTABLE}))
}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


def bytes_of(piece: str) -> bytes:
    """A piece with other characters, such as an added token, stands for itself."""
    try:
        return bytes(map(_BYTE_OF.__getitem__, piece))
    except KeyError:
        return piece.encode()


def piece_of(spelled: bytes) -> str:
    return "".join(map(_CHARACTER_OF.__getitem__, spelled))
