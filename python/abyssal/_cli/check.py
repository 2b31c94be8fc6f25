from typing import Any

from abyssal import _core
from abyssal._cli import flags
from abyssal._cli.output import fields_of, print_json, print_table
from abyssal._errors import Error
from abyssal._progress import progress_bar
from abyssal._runtime import torch_options
from abyssal._runtime.options import make_options


def check(
    device: flags.Device = "cpu", threads: flags.Threads = None, json: flags.Json = False
) -> None:
    """Check this machine's kernels against the scalar reference."""
    with progress_bar("Checking") as report:
        checked = _core.check_device(make_options(device=device, threads=threads), report)
    results = [*map(fields_of, checked), *_fused_results(device)]

    if json:
        print_json(results)
    else:
        headings = ("kernels", "operation", "cases", "error", "tolerance", "result")
        print_table(headings, map(_row, results), labels=2)
    if failed := [result for result in results if not result["passed"]]:
        first = "{operation} on {kernels}".format_map(failed[0])
        raise Error(f"{len(failed)} of {len(results)} checks failed, the first being {first}")


def _fused_results(device: str) -> list[dict[str, Any]]:
    if not device.startswith(torch_options.PREFIX):
        return []
    from abyssal._torch.device import fused_operators

    fused = fused_operators(torch_options.open_device(device))
    return fused.check() if fused else []


def _row(result: dict[str, Any]) -> tuple[object, ...]:
    return (
        result["kernels"],
        result["operation"],
        result["cases"],
        f"{result['error']:.1e}",
        f"{result['tolerance']:.1e}",
        "ok" if result["passed"] else "FAILED",
    )
