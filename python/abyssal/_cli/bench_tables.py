"""The tables that `bench` prints."""

from typing import Any

from abyssal import _core
from abyssal._cli.output import fields_of, print_facts, print_json, print_table
from abyssal._units import format_bytes

_WORKLOAD = ("phase", "tokens", "depth", "batch")


def print_results(info: _core.ModelInfo, results: list[dict[str, Any]]) -> None:
    print(
        f"{info.architecture.layers} layers, {info.weights} weights "
        f"({format_bytes(info.memory.weights_read_per_token)} read per token), {info.cache} cache, "
        f"{info.kernels}, {info.threads} threads"
        + (f", in each of {info.ranks} ranks\n" if info.ranks > 1 else "\n")
    )
    rows = [
        (
            *(result[column] for column in _WORKLOAD),
            f"{result['tokens_per_second']:.2f}",
            "" if result["ceiling_share"] is None else f"{result['ceiling_share']:.0%}",
        )
        for result in results
    ]
    print_table((*_WORKLOAD, "tokens/s", "of ceiling"), rows)
    if info.memory.disk_weights:
        _print_disk_use(info, results)
    for result in results:
        if "profile" in result:
            print("\n{phase} {tokens}, depth {depth}, batch {batch}\n".format(**result))
            _print_profile(result["profile"])


def _print_disk_use(info: _core.ModelInfo, results: list[dict[str, Any]]) -> None:
    print(
        f"\n{format_bytes(info.memory.disk_weights)} of experts on a disk that reads "
        f"{info.disk.bytes_per_second / 1e9:.1f} GB/s, {format_bytes(info.memory.expert_cache)} of "
        "them in RAM. Random tokens hit less often than text.\n"
    )
    rows = [
        (
            *(result[column] for column in _WORKLOAD),
            f"{result['disk']['hit_rate']:.0%}",
            format_bytes(result["disk"]["bytes_per_token"]),
            f"{result['disk']['waiting_share']:.0%}",
        )
        for result in results
    ]
    print_table((*_WORKLOAD, "hits", "read per token", "waiting"), rows)


def _print_profile(operations: list[dict[str, Any]]) -> None:
    total = sum(each["seconds"] for each in operations)
    rows = [
        (
            each["operation"],
            each["calls"],
            f"{1e3 * each['seconds']:.1f}",
            f"{each['seconds'] / total:.1%}",
            f"{each['bytes'] / 1e6:.0f}",
            f"{each['multiply_adds'] / 1e9:.1f}",
            f"{each['ceiling_share']:.0%}",
        )
        for each in operations
    ]
    print_table(("operation", "calls", "ms", "time", "MB", "G mul-add", "of ceiling"), rows)


def print_attention(timings: list[_core.AttentionTiming], json: bool) -> None:
    if json:
        print_json([fields_of(timing) for timing in timings])
        return
    rows = []
    for timing in timings:
        seconds = (timing.indexer_seconds, timing.sparse_seconds, timing.dense_seconds)
        gain = timing.dense_seconds / (timing.indexer_seconds + timing.sparse_seconds)
        rows.append(
            (timing.depth, timing.next_n, *(f"{1e3 * each:.2f}" for each in seconds), f"{gain:.1f}")
        )
    print_table(("depth", "next_n", "indexer ms", "sparse ms", "dense ms", "gain"), rows, labels=0)


def print_ceilings(ceilings: _core.Ceilings, json: bool) -> None:
    if json:
        print_json(fields_of(ceilings))
        return
    attention = ceilings.attention_multiply_adds_per_second
    print_facts(
        {
            "Memory": f"{ceilings.read_bytes_per_second / 1e9:.1f} GB/s",
            "Float32": f"{ceilings.f32_multiply_adds_per_second / 1e9:.1f} G multiply-adds/s",
            "Int8": f"{ceilings.int8_multiply_adds_per_second / 1e9:.1f} G multiply-adds/s with "
            f"4-bit weights, {ceilings.q8_multiply_adds_per_second / 1e9:.1f} with 8-bit",
            "Attention": f"{attention / 1e9:.1f} G multiply-adds/s",
        }
    )
