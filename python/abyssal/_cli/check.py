from abyssal import _core
from abyssal._cli import flags
from abyssal._cli.output import fields_of, print_json, print_table
from abyssal._errors import Error
from abyssal._options import make_options
from abyssal._progress import progress_bar


def check(
    device: flags.Device = "cpu", threads: flags.Threads = None, json: flags.Json = False
) -> None:
    """Check this machine's kernels against the scalar reference."""
    with progress_bar("Checking") as report:
        results = _core.check_device(make_options(device=device, threads=threads), report)

    if json:
        print_json([fields_of(result) for result in results])
    else:
        headings = ("kernels", "operation", "cases", "error", "tolerance", "result")
        print_table(headings, map(_row, results), labels=2)
    if failed := [result for result in results if not result.passed]:
        first = f"{failed[0].operation} on {failed[0].kernels}"
        raise Error(f"{len(failed)} of {len(results)} checks failed, the first being {first}")


def _row(result: _core.CheckResult) -> tuple[object, ...]:
    return (
        result.kernels,
        result.operation,
        result.cases,
        f"{result.error:.1e}",
        f"{result.tolerance:.1e}",
        "ok" if result.passed else "FAILED",
    )
