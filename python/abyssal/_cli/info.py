import dataclasses
import resource
from pathlib import Path
from typing import Any

from abyssal import _core
from abyssal._cli import flags, numa
from abyssal._cli.output import fields_of, print_facts, print_json, print_table
from abyssal._cli.rank_flags import RankFlags
from abyssal._cli.verdict import Planner, least_memory, verdict
from abyssal._models.loading import locate_config
from abyssal._runtime.options import CACHE_FORMATS, WEIGHT_FORMATS, Arguments
from abyssal._units import format_bytes, format_count

_CONTEXTS = (4096, 32768)
_WITHOUT_DRAFTS = {
    "none": "",
    "off": "it has a draft layer, which --draft-tokens 0 leaves out",
    "absent": "the config has a draft layer, but the files lack one that can run",
    "no_room": "it has a draft layer, left out for lack of memory; --draft-tokens N insists on it",
}


def info(
    model: flags.OptionalModel = None,
    *,
    shape: flags.ShapeFlags,
    engine: Arguments,
    spread: RankFlags,
    json: flags.Json = False,
) -> None:
    """Say whether a model runs here and how fast, and describe it, without loading it."""
    options = dataclasses.replace(engine, expert_split=spread.expert_split).options()
    source = shape.source(model, locate_config)
    ranks = len(spread.processors()) or 1
    plan = _core.describe_for_ranks(source, options, ranks)
    planner = Planner(source, options, ranks)
    report = _report(plan, planner)
    if json:
        print_json(
            report | {"least_memory": least_memory(planner) if plan.device == "cpu" else None}
        )
        return
    print_facts(verdict(planner, plan))
    print()
    print_facts(_facts(report))
    print()
    _print_weight_formats(report)
    print()
    _print_cache_formats(report)


def _report(plan: _core.ModelInfo, planner: Planner) -> dict[str, Any]:
    interpreter = _resident_bytes()

    def with_weights(weights: str) -> dict[str, Any]:
        other = planner.plan(weights=weights)
        memory = other.memory
        return {
            "bytes": memory.weights + memory.host_weights + memory.disk_weights,
            "on_disk": memory.disk_weights,
            "read_per_token": memory.weights_read_per_token,
            "fits": other.fits,
        }

    def with_cache(cache: str) -> dict[str, int]:
        longest = plan.architecture.max_positions
        memory = planner.plan(
            cache=cache, max_context=longest, draft_tokens=plan.draft_tokens
        ).memory
        return {"bytes_per_token": memory.cache_per_token, "windows": memory.cache_windows}

    sampling = fields_of(plan.default_sampling)
    del sampling["logit_bias"]  # No checkpoint has a default for it.
    return fields_of(plan) | {
        "architecture": fields_of(plan.architecture),
        "disk": fields_of(plan.disk),
        "memory": fields_of(plan.memory)
        | {"interpreter": interpreter, "peak": plan.memory.total + interpreter},
        # Rounded, because a float32 of 0.6 would print as 0.6000000238.
        "default_sampling": {
            name: round(value, 6) for name, value in sampling.items() if value is not None
        },
        "numa_nodes": len(numa.nodes()),
        "weight_formats": {plan.weights: with_weights("auto")}
        if plan.converted
        else {weights: with_weights(weights) for weights in WEIGHT_FORMATS},
        "cache_formats": {cache: with_cache(cache) for cache in CACHE_FORMATS},
    }


def _resident_bytes() -> int:
    # Not getrusage, whose peak includes that of the process which started this one.
    resident_pages = Path("/proc/self/statm").read_text(encoding="ascii").split()[1]
    return int(resident_pages) * resource.getpagesize()


def _drafting(report: dict[str, Any]) -> str:
    layer = _WITHOUT_DRAFTS.get(report["draft_layer"])
    if report["draft_tokens"]:
        layer = f"up to {report['draft_tokens']} tokens from the draft layer"
        layer += "" if report["converted"] else ", if the shards hold it"
    lookup = report["lookup_tokens"] and f"up to {report['lookup_tokens']} tokens by lookup"
    return "; ".join(filter(None, (layer, lookup))) or "none"


def _facts(report: dict[str, Any]) -> dict[str, str]:
    model = report["architecture"]
    size = {name: format_bytes(count) for name, count in report["memory"].items()}
    defaults = report["default_sampling"].items()
    sampling = ", ".join(f"{name} {value}" for name, value in defaults if value)
    experts = (
        f"{model['experts_per_token']} of {model['routed_experts']} for each token, "
        f"in {model['moe_layers']} layers"
    )
    tables = f"{size['disk_tables']} of tables stay on disk, where a token reads a few rows"
    facts = {
        "Model": f"{model['model_type']}, {model['layers']} layers, width {model['hidden_size']}, "
        f"vocabulary {model['vocab_size']}",
        "Parameters": f"{format_count(model['parameters'])}, of which a token uses "
        f"{format_count(model['active_parameters'])}",
        "Attention": f"{model['attention'].upper()}, {model['heads']} heads, "
        f"up to {model['max_positions']} tokens",
        "Experts": experts if model["moe_layers"] else "none",
        "Drafting": _drafting(report),
        "Sampling": sampling or "greedy",
        "Kernels": f"{report['kernels']}, {report['threads']} threads",
        "Weights": f"{size['weights']}, {report['weights']}"
        + (", converted" if report["converted"] else "")
        + (f", and {size['disk_weights']} on disk" if report["memory"]["disk_weights"] else ""),
        **({"Engram": tables} if report["memory"]["disk_tables"] else {}),
        "Cache": f"{size['cache']}, {report['cache']}, when all {report['max_context']} tokens "
        "are used",
        "Peak memory": f"{size['peak']}, with {size['scratch']} of scratch and "
        f"{size['interpreter']} for Python",
    }
    if report["ranks"] > 1:
        facts["Ranks"] = f"{report['ranks']} on this machine; threads and memory are those of each"
    elif report["device"] == "cpu" and report["numa_nodes"] > 1:
        facts["Ranks"] = f"this machine has {report['numa_nodes']} NUMA nodes: use --ranks numa"
    if not report["device"].startswith("cuda"):
        return facts
    layers = report["cpu_expert_layers"]
    in_ram = size["expert_cache" if report["memory"]["disk_weights"] else "host_weights"]
    facts |= {
        "Weights": f"{size['weights']}, {report['weights']}"
        + (", converted, on the GPU" if report["converted"] else ", on the GPU"),
        "Peak memory": f"{size['total']} of the GPU's, with {size['scratch']} of scratch",
        "Placement": f"the routed experts of {layers} layers in RAM, {in_ram} of the "
        f"{size['host_available']} available"
        if layers
        else "all on the GPU",
    }
    if report["memory"]["hot_experts"]:
        facts["Hot experts"] = f"{size['hot_experts']} on the GPU, as copies of the most chosen"
    if layers:
        facts["Prompts"] = (
            f"send their busy experts to the GPU, for {report['step_tokens']} tokens at a time"
            if report["streams_experts"]
            else "leave the experts that the GPU lacks to the CPU"
        )
    return facts


def _print_weight_formats(report: dict[str, Any]) -> None:
    rows = [
        (
            name,
            format_bytes(memory["bytes"]),
            format_bytes(memory["read_per_token"]),
            "no" if not memory["fits"] else "from disk" if memory["on_disk"] else "yes",
        )
        for name, memory in report["weight_formats"].items()
    ]
    print_table(("weights", "size", "read per token", "fits"), rows)


def _print_cache_formats(report: dict[str, Any]) -> None:
    longest = report["architecture"]["max_positions"]
    contexts = [*(context for context in _CONTEXTS if context < longest), longest]
    rows = [
        (name, *(format_bytes(tokens * memory["bytes_per_token"]) for tokens in (1, *contexts)))
        for name, memory in report["cache_formats"].items()
    ]
    print_table(("cache", "per token", *(f"{context} tokens" for context in contexts)), rows)
    if report["memory"]["cache_windows"]:
        formats = report["cache_formats"].items()
        sizes = ", ".join(f"{format_bytes(each['windows'])} in {name}" for name, each in formats)
        print(f"\nWindows, which grow with --max-sequences, add up to\n{sizes}.")
