"""The parts of `abyssal chat`."""
