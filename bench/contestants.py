"""The engines to time, each with the fastest settings found for it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import programs
from workload import Workload

IK_LAYERS = (
    "ik_llama.cpp loads a model without a query rank only if it has 26 or 27 layers: "
    "pass --layers 27, or widen the three `is_lite` tests in its source"
)
# Our weights are in huge pages. This has the C library put a peer's there too.
HUGE_PAGES = ("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")


class Contestant(Protocol):
    name: str
    cache: str
    bytes_per_token: int

    def measure(self, workloads: list[Workload]) -> dict[Workload, float]:
        """Tokens a second in one run after a warm-up, for each workload that it has a test for."""


class Abyssal:
    name = "abyssal"

    def __init__(self, model: Sequence[object], threads: int | None, cache: str) -> None:
        self._flags = [*model, "--cache", cache]
        if threads is not None:
            self._flags += ["--threads", threads]
        info = programs.abyssal("info", *self._flags)
        self.bytes_per_token: int = info["memory"]["weights_read_per_token"]
        self.cache: str = info["cache"]
        self.threads: int = info["threads"]
        self.kernels: str = info["kernels"]
        self.ceiling_shares: dict[Workload, list[float]] = defaultdict(list)

    def measure(self, workloads: list[Workload]) -> dict[Workload, float]:
        # Few processes, because quantising the random model takes longer than timing it.
        rates = {}
        for batch in dict.fromkeys(each.batch for each in workloads):
            together = [each for each in workloads if each.batch == batch]
            tokens = {"prefill": 0, "decode": 0} | {each.phase: each.tokens for each in together}
            depths = ",".join(map(str, sorted({each.depth for each in together})))
            sizes = ["-p", tokens["prefill"], "-n", tokens["decode"], "-d", depths]
            for run in programs.abyssal("bench", *self._flags, *sizes, "--batch", batch, "-r", 1):
                workload = Workload(run["phase"], run["tokens"], run["depth"], batch)
                rates[workload] = run["tokens_per_second"]
                self.ceiling_shares[workload].append(run["ceiling_share"])
        return rates


class LlamaCpp:
    name = "llama.cpp"
    cache = "f16"
    hint = ""

    def __init__(self, program: Path, usage: str, model: Path, threads: int, size: int) -> None:
        self.bytes_per_token = size
        self._program = program
        self._flags = ["-m", model, "-t", threads]
        self._no_mapping = ["--load-mode", "none"] if "--load-mode" in usage else ["-mmp", "0"]

    def measure(self, workloads: list[Workload]) -> dict[Workload, float]:
        return {each: rate for each in workloads if (rate := self._rate(each))}

    def _rate(self, workload: Workload) -> float | None:
        if workload.batch > 1:
            return None
        is_deep_prefill = workload.phase == "prefill" and workload.depth > 0
        flags = ("-fa", int(not is_deep_prefill), "-d", workload.depth)
        return self._bench(*flags, *_sizes(workload))[-1]

    def _bench(self, *flags: object) -> list[float]:
        once = ("-r", 1, "-o", "json")
        return self._run(self._program, r'"avg_ts": ([\d.]+)', *self._no_mapping, *once, *flags)

    def _run(self, program: Path, pattern: str, *flags: object) -> list[float]:
        """The figures that match. Results come mixed with the log, so they aren't JSON."""
        output = programs.run(
            *HUGE_PAGES, program, *self._flags, *flags, hint=self.hint, with_log=True
        )
        figures = re.findall(pattern, output)
        if not figures:
            raise SystemExit(f"{program} printed no result")
        return [float(figure) for figure in figures]


class IkLlamaCpp(LlamaCpp):
    """Runs `llama-bench`, and for what that can't time, the programs in the same folder."""

    name = "ik_llama.cpp"
    cache = "q8_0"
    hint = IK_LAYERS
    repacks = True

    def measure(self, workloads: list[Workload]) -> dict[Workload, float]:
        # These share a process, because loading takes longer than they do.
        plain = [each for each in workloads if each.depth == 0 and each.batch == 1]
        rates = self._bench(*self._settings(), *_sizes(*plain)) if plain else []
        measured = dict(zip(plain, rates, strict=True))
        measured |= self._sweep([each for each in workloads if each.depth > 0])
        return measured | super().measure([each for each in workloads if each not in measured])

    def _sweep(self, workloads: list[Workload]) -> dict[Workload, float]:
        """Goes to the greatest depth once, a whole prompt at a time, and decodes after each."""
        program = self._program.with_name("llama-sweep-bench")
        tokens = {"prefill": 512, "decode": 1} | {each.phase: each.tokens for each in workloads}
        step = tokens["prefill"]
        workloads = [each for each in workloads if each.depth % step == 0]
        if not workloads or not program.is_file():
            return {}
        context = max(each.depth for each in workloads) + max(tokens.values())
        sizes = ("-c", context, "-b", step, "-ub", step, "-n", tokens["decode"])
        flags = (*sizes, "--output-format", "jsonl", *self._sibling_flags())
        rates = self._run(program, r'"speed_(?:pp|tg)": ([\d.]+)', *flags)
        return {
            each: rates[each.depth // step * 2 + (each.phase == "decode")] for each in workloads
        }

    def _settings(self) -> tuple[object, ...]:
        return ("-rtr", int(self.repacks), "-ctk", self.cache)

    def _sibling_flags(self) -> tuple[object, ...]:
        return ("--no-mmap", *["-rtr"] * self.repacks, "-ctk", self.cache)

    def _rate(self, workload: Workload) -> float | None:
        tokens, depth, batch = workload.tokens, workload.depth, workload.batch
        if workload.phase == "decode" and batch == 1:  # At a depth that the sweep doesn't stop at.
            return self._bench(*self._settings(), "-p", 0, "-n", 0, "-gp", f"{depth},{tokens}")[-1]
        program = self._program.with_name("llama-batched-bench")
        if batch == 1 or not program.is_file():
            return None
        # The first of the two runs warms up.
        sizes = ("-npp", 1, "-ntg", tokens, "-npl", f"{batch},{batch}", "-c", batch * (tokens + 1))
        eighth_column = r"(?m)^(?:\| +[\d.]+ ){7}\| +([\d.]+)"
        return self._run(program, eighth_column, *self._sibling_flags(), *sizes)[-1]


class IkWithoutRepacking(IkLlamaCpp):
    """Some types run faster as they are stored."""

    name = "ik_llama.cpp -rtr 0"
    repacks = False


def open_peer(program: Path, model: Path, threads: int, bytes_per_token: int) -> list[Contestant]:
    """One for each setting that may be the fastest."""
    usage = programs.run(program, "--help")
    kinds = [IkLlamaCpp, IkWithoutRepacking] if "--run-time-repack" in usage else [LlamaCpp]
    return [kind(program, usage, model, threads, bytes_per_token) for kind in kinds]


def _sizes(*workloads: Workload) -> list[object]:
    tokens = {"prefill": 0, "decode": 0} | {each.phase: each.tokens for each in workloads}
    return ["-p", tokens["prefill"], "-n", tokens["decode"]]
