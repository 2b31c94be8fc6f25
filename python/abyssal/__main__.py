import signal


def main() -> int:
    # There is nothing to tidy yet, so Ctrl-C may end the imports without a traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from abyssal._cli import main as commands

    signal.signal(signal.SIGINT, handler)
    return commands.main()


if __name__ == "__main__":
    raise SystemExit(main())
