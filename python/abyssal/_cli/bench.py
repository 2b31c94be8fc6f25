import contextlib
import itertools
import math
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from abyssal import _core
from abyssal._arguments import integer
from abyssal._cli import bench_tables, flags
from abyssal._cli.output import fields_of, print_json
from abyssal._cli.rank_flags import RankFlags
from abyssal._errors import Error
from abyssal._models.loading import locate_config, locate_to_run
from abyssal._progress import progress_bar
from abyssal._runtime import process_group
from abyssal._runtime.options import Arguments

_PAGE_TOKENS = 256  # The most of any model.


class _Workload(NamedTuple):
    phase: _core.Phase
    tokens: int
    depth: int
    batch: int

    @property
    def cache_tokens(self) -> int:
        pages = (self.depth + self.tokens + _PAGE_TOKENS - 1) // _PAGE_TOKENS
        return self.batch * pages * _PAGE_TOKENS


def bench(
    model: flags.OptionalModel = None,
    *,
    shape: flags.ShapeFlags,
    prefill: Annotated[str, Option("--n-prompt", "-p", help="Prompt tokens; 0 skips.")] = "512",
    decode: Annotated[str, Option("--n-gen", "-n", help="Decoded tokens; 0 skips.")] = "128",
    depth: Annotated[str, Option("--depth", "-d", help="Tokens cached beforehand.")] = "0",
    batch: Annotated[str, Option(help="Sequences that run together.")] = "1",
    repeats: Annotated[int, Option("--repetitions", "-r", min=1, help="Timed runs.")] = 3,
    ceilings: Annotated[bool, Option("--ceilings", help="Measure the hardware instead.")] = False,
    profile: Annotated[bool, Option("--profile", help="Also time each operation.")] = False,
    attention: Annotated[
        str | None,
        Option(
            metavar="NEXT_N", help="Time one layer's attention instead, for such as 1,4 queries."
        ),
    ] = None,
    engine: Arguments,
    spread: RankFlags,
    json: flags.Json = False,
) -> None:
    """Measure prefill and decode speed.

    -p, -n, -d and --batch take lists such as 0,4096, and every combination runs. Each figure is
    the median of the timed runs, after one to warm up.
    """
    if (ceilings or attention is not None) and len(spread.processors()) > 1:
        raise flags.UsageError("--ceilings and --attention measure one rank")
    options = engine.options()
    if ceilings:
        if model is not None or shape != flags.ShapeFlags():
            raise flags.UsageError("--ceilings takes no model")
        bench_tables.print_ceilings(_core.measure_ceilings(options), json)
        return

    if attention is not None:
        source = shape.source(model, locate_config)
        depths, queries = _counts("-d", depth, least=0), _counts("--attention", attention, least=1)
        with progress_bar("Measuring") as report:
            timings = _core.time_attention(
                source, depths, queries, integer("-r", repeats), options, report
            )
        bench_tables.print_attention(timings, json)
        return

    workloads = _workloads(prefill, decode, depth, batch)
    options = spread.start(engine).options()
    options.draft_tokens = options.draft_tokens or 0  # Random tokens can't be guessed.
    if options.max_context is None:
        cache_tokens = max(workload.cache_tokens for workload in workloads)
        options.max_context = integer("the tokens to cache", cache_tokens)
    if options.max_sequences is None:
        options.max_sequences = max(workload.batch for workload in workloads)

    def locate() -> Path | _core.Shape:
        return shape.source(model, lambda name: locate_to_run(name, options))

    process_group.follow_unless_first(options, locate)
    source = locate()
    _core.describe(source, options)  # A mistake should not wait for the ceilings.
    earlier = _ceilings(options, required=profile)
    with progress_bar("Loading", in_bytes=True) as report:
        benchmark = _core.Benchmark.load(source, options, report)
    meter = _meter(options, earlier) if earlier else None

    results = []
    with progress_bar("Measuring") as report:
        runs = itertools.count(1)

        def count_run() -> None:
            if report:
                report(next(runs), len(workloads) * (1 + repeats))

        for workload in workloads:
            results.append(_measure(benchmark, workload, repeats, meter, count_run))
            if profile and meter:
                with _ended_by_ctrl_c():
                    results[-1]["profile"] = [
                        fields_of(each) | {"ceiling_share": each.least_seconds / each.seconds}
                        for each in benchmark.profile(_core.Workload(*workload), meter())
                    ]
    if json:
        print_json(results)
    else:
        bench_tables.print_results(benchmark.info, results)


def _ceilings(options: _core.Options, required: bool) -> _core.Ceilings | None:
    """There are none for the scalar kernels, nor without the memory to measure them in."""
    try:
        return _core.measure_ceilings(options)
    except Error:
        if required:
            raise
        return None


def _meter(options: _core.Options, earlier: _core.Ceilings) -> Callable[[], _core.Ceilings]:
    """If the model has left no memory to measure in, the earlier figures must serve."""
    try:
        return _core.CeilingMeter(options).measure
    except Error:
        return lambda: earlier


def _disk_limit(info: _core.ModelInfo, result: dict[str, Any]) -> float:
    """In tokens a second, for the experts that the timed runs missed."""
    missed: float = result["disk"]["missed_bytes_per_token"] if "disk" in result else 0
    return info.disk.bytes_per_second / missed if missed else math.inf


def _workloads(prefill: str, decode: str, depth: str, batch: str) -> list[_Workload]:
    phases = [(_core.Phase.PREFILL, tokens) for tokens in _counts("-p", prefill, least=0)]
    phases += [(_core.Phase.DECODE, tokens) for tokens in _counts("-n", decode, least=0)]
    depths, batches = _counts("-d", depth, least=0), _counts("--batch", batch, least=1)
    workloads = [
        _Workload(phase, tokens, cached, sequences)
        for cached, sequences, (phase, tokens) in itertools.product(depths, batches, phases)
        if tokens > 0
    ]
    if not workloads:
        raise flags.UsageError("-p and -n are both 0, which leaves nothing to measure")
    return workloads


def _counts(flag: str, listed: str, least: int) -> list[int]:
    counts = flags.parse_integers(flag, listed)
    if min(counts) < least:
        raise flags.UsageError(f"{flag} must be at least {least}, not {min(counts)}")
    return counts


def _measure(
    benchmark: _core.Benchmark,
    workload: _Workload,
    repeats: int,
    meter: Callable[[], _core.Ceilings] | None,
    count_run: Callable[[], None],
) -> dict[str, Any]:
    """The runs take turns with the ceilings, and each is held to the higher of its neighbours."""
    import statistics  # Slow to import, and every command imports this module.

    work = _core.Workload(*workload)

    def run() -> float:
        with _ended_by_ctrl_c():
            rate = benchmark.tokens_per_second(work)
        count_run()
        return rate

    def ceiling() -> list[float]:
        with _ended_by_ctrl_c():
            return [benchmark.ceiling(work, meter())] if meter else []

    ceiling()  # The first call counts the work, in a run that also warms a CPU up.
    if not meter or benchmark.info.device != "cpu":
        run()
    else:
        count_run()
    before = fields_of(benchmark.expert_reads)
    rates, limits = [], ceiling()
    for _ in range(repeats):
        rates.append(run())
        limits += ceiling()

    result = workload._asdict() | {
        "phase": workload.phase.name.lower(),
        "tokens_per_second": statistics.median(rates),
        "weights_read_per_token": benchmark.info.memory.weights_read_per_token,
    }
    if benchmark.info.memory.disk_weights:
        after = fields_of(benchmark.expert_reads)
        reads = {name: total - before[name] for name, total in after.items()}
        result["disk"] = _disk_use(reads, workload.tokens * workload.batch, rates)
    disk = _disk_limit(benchmark.info, result)
    shares = [
        rate / min(max(around), disk)
        for rate, around in zip(rates, itertools.pairwise(limits), strict=False)
    ]
    return result | {"ceiling_share": statistics.median(shares) if shares else None}


def _disk_use(reads: dict[str, float], tokens: int, rates: list[float]) -> dict[str, float]:
    """Of runs at these rates, each of so many tokens."""
    return {
        "hit_rate": reads["hits"] / max(reads["hits"] + reads["misses"], 1),
        "missed_bytes_per_token": reads["missed_bytes"] / (tokens * len(rates)),
        "bytes_per_token": reads["bytes"] / (tokens * len(rates)),
        "waiting_share": reads["seconds_waited"] / sum(tokens / rate for rate in rates),
    }


@contextlib.contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """A timed run can take minutes, and has no callback from which Python could raise."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
