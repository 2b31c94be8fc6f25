"""The engines to time, each with the fastest settings found for it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import programs
from workload import SHAPE, Workload

IK_LAYERS = (
    "ik_llama.cpp loads a model without a query rank only if it has 26 or 27 layers: "
    "pass --layers 27, or widen the two `is_lite` tests in its source"
)


class Contestant(Protocol):
    name: str
    bytes_per_token: int

    def measure(self, workloads: list[Workload]) -> dict[Workload, float]:
        """Tokens a second in one run after a warm-up, for each workload that it has a test for."""


class Abyssal:
    name = "abyssal"

    def __init__(self, layers: int, threads: int | None) -> None:
        self._flags: list[object] = ["--shape", SHAPE, "--layers", layers, "--weights", "q4"]
        if threads is not None:
            self._flags += ["--threads", threads]
        info = programs.abyssal("info", *self._flags)
        self.bytes_per_token: int = info["memory"]["weights_read_per_token"]
        self.threads: int = info["threads"]
        self.kernels: str = info["kernels"]

    def measure(self, workloads: list[Workload]) -> dict[Workload, float]:
        # All in one process, because quantising the random model takes longer than timing it.
        tokens = {"prefill": 0, "decode": 0} | {each.phase: each.tokens for each in workloads}
        depths = ",".join(map(str, sorted({each.depth for each in workloads})))
        sizes = ["-p", tokens["prefill"], "-n", tokens["decode"], "-d", depths]
        return {
            Workload(run["phase"], run["tokens"], run["depth"]): run["tokens_per_second"]
            for run in programs.abyssal("bench", *self._flags, *sizes, "-r", 1)
        }


@dataclass
class LlamaBench:
    program: Path
    model: Path
    threads: int
    bytes_per_token: int

    def __post_init__(self) -> None:
        usage = programs.run(self.program, "--help")
        self._is_ik = "--run-time-repack" in usage
        self._no_mapping = ["--load-mode", "none"] if "--load-mode" in usage else ["-mmp", "0"]
        self.name = "ik_llama.cpp" if self._is_ik else "llama.cpp"

    def measure(self, workloads: list[Workload]) -> dict[Workload, float]:
        settings = _ik_settings if self._is_ik else _llama_cpp_settings
        return {each: self._run(flags) for each in workloads if (flags := settings(each))}

    def _run(self, flags: list[object]) -> float:
        common = ["-m", self.model, "-t", self.threads, *self._no_mapping, "-r", 1, "-o", "json"]
        output = programs.run(self.program, *common, *flags, hint=IK_LAYERS if self._is_ik else "")
        # Not parsed as JSON, because a peer may log to the same stream.
        [rate] = re.findall(r'"avg_ts": ([\d.]+)', output)
        return float(rate)


def _ik_settings(workload: Workload) -> list[object] | None:
    if workload.depth == 0:
        return ["-rtr", 1, *_sizes(workload)]
    if workload.phase == "decode":
        return ["-rtr", 1, "-p", 0, "-n", 0, "-gp", f"{workload.depth},{workload.tokens}"]
    return None


def _llama_cpp_settings(workload: Workload) -> list[object]:
    is_deep_prefill = workload.phase == "prefill" and workload.depth > 0
    return ["-fa", 0 if is_deep_prefill else 1, "-d", workload.depth, *_sizes(workload)]


def _sizes(workload: Workload) -> list[object]:
    prompt, decoded = (workload.tokens, 0) if workload.phase == "prefill" else (0, workload.tokens)
    return ["-p", prompt, "-n", decoded]
