"""The `abyssal` command."""
