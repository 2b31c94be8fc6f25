"""The HTTP server of `abyssal serve`. Start at `app`."""
