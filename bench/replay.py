"""Simulates DeepSeek V3 on more cores than this machine has.

A real step is cut into tasks for that many threads, and one thread runs and times them. They are
then replayed on identical cores, with a cost for each region and each claim of a task, and with
memory of a limited bandwidth. Only weights and records count against that, and not activations.
"""

import argparse
import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import programs
from abyssal import _core
from abyssal._runtime.options import make_options

SHAPE = "deepseek-v3"
DENSE_LAYERS, LAYERS = 3, 61
RECORDED_LAYERS = 5  # The last one's experts see only one row of a prompt.
CREW_SIZE = 8  # As in ThreadPool.


@dataclass(frozen=True)
class Machine:
    threads: int
    bandwidth: float
    core_bandwidth: float
    barrier: float  # Seconds to start a region, and to learn that it has ended.
    claim: float  # Seconds for which taking a task holds its crew's counter.


class Operation(NamedTuple):
    name: str
    bytes: int
    serial: float
    regions: list[list[float]]
    repeats: float = 1


def region_seconds(tasks: list[float], rate: float, machine: Machine) -> float:
    """Each task reads `rate` bytes a second when alone. Together they share the bandwidth."""
    crews = math.ceil(machine.threads / CREW_SIZE)
    waiting = iter(tasks)
    ends = [task + machine.claim for _, task in zip(range(machine.threads), waiting, strict=False)]
    heapq.heapify(ends)
    seconds = progress = 0.0  # The latter in a lone task's time.
    while ends:
        allowed = min(machine.core_bandwidth, machine.bandwidth / len(ends))
        end = heapq.heappop(ends)
        seconds += (end - progress) * max(1, rate / allowed)
        progress = end
        if (task := next(waiting, None)) is not None:
            heapq.heappush(ends, end + task + machine.claim)
    # Each thread also finds its counter empty, and reports that it has finished.
    claims = machine.claim * (len(tasks) + 2 * min(len(tasks), machine.threads)) / crews
    return machine.barrier + max(seconds, claims)


def seconds_of(operation: Operation, machine: Machine) -> float:
    """Its bytes are taken to be read evenly over its longest stretch."""
    longest = max([operation.serial, *map(sum, operation.regions)])
    rate = operation.bytes / longest if operation.bytes else 0
    seconds = operation.serial
    if operation.serial == longest:
        seconds *= max(1, rate / machine.core_bandwidth)
    for tasks in operation.regions:
        seconds += region_seconds(tasks, rate if sum(tasks) == longest else 0, machine)
    return operation.repeats * seconds


def record(benchmark: _core.Benchmark, work: _core.Workload, rounds: int) -> list[Operation]:
    """Each time is the median of its rounds, wherever they were cut into the same tasks."""
    operations = []
    for calls in zip(*(benchmark.trace(work) for _ in range(rounds)), strict=True):
        all_regions = [call.regions for call in calls]
        alike = [each for each in all_regions if [*map(len, each)] == [*map(len, all_regions[0])]]
        regions = [
            [*map(statistics.median, zip(*rounds_of, strict=True))]
            for rounds_of in zip(*alike, strict=True)
        ]
        serial = statistics.median(call.serial_seconds for call in calls)
        operations.append(Operation(calls[0].operation, calls[0].bytes, serial, regions))
    return operations


def whole_model(operations: list[Operation]) -> Iterator[Operation]:
    """Repeats the recorded branches, each of which ends by adding to the residual stream."""
    branch: list[Operation] = []
    had_experts = False
    for operation in operations:
        if operation.name == "embed":  # A pass begins.
            yield from [*branch, operation]
            branch, had_experts = [], False
            continue
        branch.append(operation)
        if operation.name != "add":
            continue
        names = " ".join(each.name for each in branch)
        repeats = LAYERS / RECORDED_LAYERS if "attend" in names else 1
        if "experts" in names and not had_experts:
            repeats, had_experts = LAYERS - DENSE_LAYERS - 1, True
        yield from (each._replace(repeats=repeats) for each in branch)
        branch = []
    yield from branch


def print_operations(operations: list[Operation], machine: Machine) -> None:
    seconds: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0])
    for each in operations:
        seconds[each.name][0] += seconds_of(each, machine)
        seconds[each.name][1] += each.repeats * each.serial
        seconds[each.name][2] += least_seconds([each], machine)
    print(f"    {'ms':30}     total    serial     least")
    for name, own in sorted(seconds.items(), key=lambda item: item[1][2] - item[1][0])[:12]:
        print(f"    {name:30}", *(f"{1e3 * each:9.2f}" for each in own))


def work_seconds(operations: list[Operation]) -> float:
    return sum(each.repeats * (each.serial + sum(map(sum, each.regions))) for each in operations)


def bytes_of(operations: list[Operation]) -> float:
    return sum(each.repeats * each.bytes for each in operations)


def least_seconds(operations: list[Operation], machine: Machine) -> float:
    bandwidth = min(machine.bandwidth, machine.threads * machine.core_bandwidth)
    return max(bytes_of(operations) / bandwidth, work_seconds(operations) / machine.threads)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--threads", type=int, nargs="+", default=[16, 64, 128], help="to simulate")
    add("--bandwidth", type=float, default=460, help="GB/s, of all cores")
    add("--core-bandwidth", type=float, default=20, help="GB/s, of one")
    add("--barrier", type=float, default=3, help="microseconds")
    add("--claim", type=float, default=0.1, help="microseconds")
    add("-p", dest="prefill", type=int, default=2048, help="prompt tokens")
    add("-d", dest="depth", type=int, default=512, help="tokens cached before decoding")
    add("--rounds", type=int, default=3, help="recordings of each step")
    add("--profile", action="store_true", help="list the operations that lose most")
    arguments = parser.parse_args()
    machine = Machine(
        1,
        arguments.bandwidth * 1e9,
        arguments.core_bandwidth * 1e9,
        arguments.barrier / 1e6,
        arguments.claim / 1e6,
    )
    tokens = {"decode": 1, "prefill": arguments.prefill}
    workloads = {
        "decode": _core.Workload(_core.Phase.DECODE, 1, arguments.depth, 1),
        "prefill": _core.Workload(_core.Phase.PREFILL, arguments.prefill, 0, 1),
    }

    shape = ("--shape", SHAPE, "--layers", RECORDED_LAYERS, "--weights", "q4", "--draft-tokens", 0)
    model = programs.converted(f"{SHAPE}-{RECORDED_LAYERS}-layers-q4", lambda: shape)

    def load(threads: int | None) -> _core.Benchmark:
        context = max(arguments.depth, arguments.prefill) + 256
        options = make_options(threads=threads, max_context=context, draft_tokens=0)
        return _core.Benchmark.load(model, options)

    # With this machine's own cores, the replay can be held to the real thing.
    benchmark = load(None)
    here = replace(machine, threads=benchmark.info.threads, core_bandwidth=math.inf)
    alone = {}
    for name, work in workloads.items():
        operations = record(benchmark, work, arguments.rounds)
        bandwidth = _core.measure_ceilings(make_options()).read_bytes_per_second
        here = replace(here, bandwidth=bandwidth)
        replayed = tokens[name] / sum(seconds_of(each, here) for each in operations)
        if name == "decode":  # One step would be over before the threads had woken.
            work = _core.Workload(_core.Phase.DECODE, 16, arguments.depth, 1)
        real = statistics.median(benchmark.tokens_per_second(work) for _ in range(arguments.rounds))
        alone[name] = work_seconds([*whole_model(operations)])
        print(
            f"{name}, {RECORDED_LAYERS} layers on this machine's {here.threads} threads: "
            f"{replayed:.1f} tokens/s replayed, {real:.1f} measured",
            flush=True,
        )

    for threads in arguments.threads:
        del benchmark
        benchmark = load(threads)
        machine = replace(machine, threads=threads)
        for name, work in workloads.items():
            operations = [*whole_model(record(benchmark, work, arguments.rounds))]
            seconds = sum(seconds_of(each, machine) for each in operations)
            print(
                f"{name}, {LAYERS} layers on {threads} threads: {tokens[name] / seconds:.1f} "
                f"tokens/s, {bytes_of(operations) / seconds / machine.bandwidth:.0%} of the "
                f"bandwidth, {alone[name] / threads / seconds:.0%} parallel efficiency",
                flush=True,
            )
            if arguments.profile:
                print_operations(operations, machine)


if __name__ == "__main__":
    main()
