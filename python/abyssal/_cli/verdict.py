"""The first lines of `abyssal info`: whether a model runs here, how fast, and what else would."""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path

from abyssal import _core
from abyssal._errors import Error
from abyssal._runtime.options import WEIGHT_FORMATS
from abyssal._units import format_bytes, format_rate

# A token that reads less is paced by the processor's caches and its threads, and not by RAM.
_LEAST_BOUND_BY_RAM = 64 << 20
_MEMORY_STEP = 8 << 20


class Planner:
    def __init__(self, source: Path | _core.Shape, options: _core.Options, ranks: int) -> None:
        self.options = options
        self._source = source
        self._ranks = ranks
        self.plan = functools.cache(self._plan)  # Each takes a while for a large model.

    @functools.cached_property
    def kept_back(self) -> int:
        """What `memory` keeps for the rest of the process. Only a limit that binds shows it."""
        limit = max(self.plan(memory=None).memory.available * 9 // 10, _MEMORY_STEP)
        return limit - self.plan(memory=limit).memory.available

    def _plan(self, **changes: object) -> _core.ModelInfo:
        """With other values for some options. It reads no weights, so it can't time the disk."""
        options = copy.copy(self.options)
        for name, value in changes.items():
            setattr(options, name, value)
        return _core.describe_for_ranks(self._source, options, self._ranks, times_disk=False)


def verdict(planner: Planner, plan: _core.ModelInfo) -> dict[str, str]:
    facts = {"Runs here": _whether(planner.options, plan)}
    if plan.fits:
        facts["Speed"] = _speed(planner.options, plan)
    if not _is_resident(plan) and (advice := _advice(planner, plan)):
        facts["Faster" if plan.fits else "What would"] = advice
    if plan.device == "cpu":
        facts["Least RAM"] = _least_in_words(planner, plan)
    return facts


def least_memory(planner: Planner, **changes: object) -> dict[str, int]:
    """What `memory` must be: at all, and to keep every weight in RAM."""
    starved = planner.plan(**changes, memory=_MEMORY_STEP).memory
    least = starved.total + planner.kept_back
    sizes = {"to_run": least, "in_ram": least + starved.disk_weights - starved.expert_cache}
    # A step is added, since the next process may be a little larger than this one.
    return {name: (size // _MEMORY_STEP + 2) * _MEMORY_STEP for name, size in sizes.items()}


def _is_resident(plan: _core.ModelInfo) -> bool:
    return plan.fits and not plan.memory.disk_weights


def _context(plan: _core.ModelInfo) -> str:
    """A cache may be longer than the model allows any one sequence to be."""
    return f"a context of {min(plan.max_context, plan.architecture.max_positions)} tokens"


def _whether(options: _core.Options, plan: _core.ModelInfo) -> str:
    memory = plan.memory
    needed, available = format_bytes(memory.total), format_bytes(memory.available)
    whose = " on the GPU" if plan.device.startswith("cuda") else ""
    whose += " for each rank" if plan.ranks > 1 else ""
    limited = " under --memory" if options.memory and plan.device == "cpu" else ""
    context = _context(plan)
    if _is_resident(plan):
        return f"yes, in {needed} of the {available} available{whose}{limited}, with {context}"
    if plan.fits:
        return (
            f"yes, from disk, with {context}: its {format_bytes(memory.disk_weights)} of routed "
            f"experts are read from disk as needed, with {format_bytes(memory.expert_cache)} in RAM"
        )
    if memory.total <= memory.available:
        return f"no: its experts need more than the {format_bytes(memory.host_available)} of RAM"
    even = ", even with its routed experts on disk" if memory.disk_weights else ""
    return f"no: with {context} it needs {needed}{whose}{even}, but has {available}{limited}"


def _speed(options: _core.Options, plan: _core.ModelInfo) -> str:
    if plan.memory.disk_weights:
        disk = plan.disk
        given = "as the disk reads" if disk.is_measured else "if the disk reads"
        rate = format_rate(disk.tokens_per_second)
        text = f"about {rate} tokens/s, {given} {disk.bytes_per_second / 1e9:.1f} GB/s"
        is_rounded = options.weights != "auto" and not plan.converted
        return text + ("; `abyssal convert` spares rounding each expert read" if is_rounded else "")
    read = plan.memory.weights_read_per_token * plan.ranks
    exactly = "`abyssal bench` measures it"
    if plan.device != "cpu":
        return f"not predicted for {plan.device}; {exactly}"
    if read < _LEAST_BOUND_BY_RAM:
        return f"fast, since a token reads only {format_bytes(read)}; {exactly}"
    try:
        bandwidth = _core.measure_ceilings(options).read_bytes_per_second
    except Error as error:
        return f"not predicted, since {error}"
    return (
        f"up to about {format_rate(bandwidth / read)} tokens/s, as a token reads "
        f"{format_bytes(read)} and RAM just gave {bandwidth / 1e9:.0f} GB/s; {exactly}"
    )


def _advice(planner: Planner, plan: _core.ModelInfo) -> str | None:
    """The least change that keeps the model in RAM, or else the fastest from disk."""
    others = [(words, other) for words, other in _alternatives(planner, plan) if other.fits]
    for words, other in others:
        if _is_resident(other):
            return f"{words}: it then fits, with {_context(other)}"
    words, best = max(others, key=lambda each: each[1].disk.tokens_per_second, default=("", None))
    if best is None:
        return None if plan.fits else "no option: it takes more memory, or a smaller GGUF file"
    # Both at the usual rate of a disk, since only `plan` has timed this one.
    rate, own = best.disk.tokens_per_second, planner.plan().disk.tokens_per_second
    if not plan.fits:
        return f"{words}: it then runs from disk, at about {format_rate(rate)} tokens/s"
    return f"{words}: about {rate / own:.1f} times as fast" if rate > 1.2 * own else None


def _alternatives(planner: Planner, plan: _core.ModelInfo) -> Iterator[tuple[str, _core.ModelInfo]]:
    options = planner.options
    # What the user has set, beside the value that leaves it to the planner.
    unsets: dict[str, dict[str, object]] = {"": {}}
    for name, unset in (("max_context", None), ("experts", "auto"), ("memory", None)):
        if getattr(options, name) != unset:
            flag = f"--{name.replace('_', '-')}"
            unsets |= {
                f"{words} and {flag}" if words else f"leave out {flag}": changes | {name: unset}
                for words, changes in unsets.items()
            }
    smaller = _smaller_weights(planner, plan)
    for words, changes in unsets.items():
        if changes:
            yield words, planner.plan(**changes)
        for weights in smaller:
            both = f"use --weights {weights}" + (words and f", and {words}")
            yield both, planner.plan(**changes, weights=weights)


def _smaller_weights(planner: Planner, plan: _core.ModelInfo) -> list[str]:
    """From the most precise. fp8 is left out, being no smaller than q8 and less exact."""

    formats = [] if plan.converted else [each for each in WEIGHT_FORMATS if each != "fp8"]
    reads = {each: planner.plan(weights=each).memory.weights_read_per_token for each in formats}
    return [each for each in formats if reads[each] < plan.memory.weights_read_per_token]


def _least_in_words(planner: Planner, plan: _core.ModelInfo) -> str:
    def words(sizes: dict[str, int]) -> str:
        to_run, in_ram = format_bytes(sizes["to_run"]), format_bytes(sizes["in_ram"])
        return to_run if to_run == in_ram else f"{in_ram}, or {to_run} with experts on disk"

    text = words(least_memory(planner)) + (" for each rank" if plan.ranks > 1 else "")
    if not _is_resident(plan) and (smaller := _smaller_weights(planner, plan)):
        text += (
            f"; with --weights {smaller[-1]}, {words(least_memory(planner, weights=smaller[-1]))}"
        )
    return text
