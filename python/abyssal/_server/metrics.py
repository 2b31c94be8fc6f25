"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from abyssal import _core
from abyssal._runtime.completion import Completion
from abyssal._server.admission import Admission
from abyssal._server.engine_thread import EngineThread

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, engine_thread: EngineThread, admission: Admission) -> None:
        self._engine_thread = engine_thread
        self._admission = admission
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.responses = Counter(
            "abyssal_responses", "HTTP responses", ["route", "status"], registry=registry
        )
        self.first_token = Histogram(
            "abyssal_first_token_seconds",
            "From a request's submission to its first token",
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = Counter("abyssal_tokens", "Of ended sequences", ["kind"], registry=registry)

    def count(self, completion: Completion) -> None:
        if not completion.token_ids:
            return
        counts = {
            "prompt": len(completion.prompt_token_ids),
            "cached": completion.cached_tokens,
            "generated": len(completion.token_ids),
            "drafts_checked": sum(draft.checked for draft in completion.drafts),
            "drafts_accepted": sum(draft.accepted for draft in completion.drafts),
        }
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)

    def collect(self) -> Iterator[Metric]:
        now = self._engine_thread.occupancy
        sequences = {"running": now.running, "waiting": now.waiting}
        yield _by_state("abyssal_sequences", "In the engine", sequences)
        free = now.pages - now.used_pages - now.cached_pages
        pages = {"used": now.used_pages, "cached": now.cached_pages, "free": free}
        yield _by_state("abyssal_pages", "Of the cache. Cached ones give way when needed", pages)
        taken = self._admission.taken
        places = {"taken": taken, "free": self._admission.places - taken}
        yield _by_state("abyssal_places", "For running and queued sequences", places)
        yield CounterMetricFamily("abyssal_preemptions", "For lack of pages", now.preemptions)
        yield from _expert_reads(self._engine_thread.expert_reads)
        yield from _expert_shares(self._engine_thread.expert_shares)
        yield from _disk_cache(self._engine_thread.disk_cache_totals)


def _expert_reads(reads: _core.ExpertReads) -> Iterator[Metric]:
    uses = CounterMetricFamily("abyssal_expert_uses", "Of experts on disk", labels=["result"])
    uses.add_metric(["hit"], reads.hits)
    uses.add_metric(["miss"], reads.misses)
    yield uses
    yield CounterMetricFamily("abyssal_expert_read_bytes", "From the disk", reads.bytes)
    yield CounterMetricFamily(
        "abyssal_expert_wait_seconds", "For the disk, with nothing to compute", reads.seconds_waited
    )


def _expert_shares(shares: _core.ExpertShares) -> Iterator[Metric]:
    choices = CounterMetricFamily(
        "abyssal_expert_choices", "Of experts in RAM beside a GPU", labels=["run"]
    )
    choices.add_metric(["hot"], shares.hot_choices)
    choices.add_metric(["streamed"], shares.streamed_choices)
    choices.add_metric(["cpu"], shares.cpu_choices)
    yield choices
    sent = shares.streamed_bytes + shares.swapped_bytes
    yield CounterMetricFamily("abyssal_expert_sent_bytes", "From RAM to the GPU", sent)


def _disk_cache(totals: _core.DiskCacheTotals) -> Iterator[Metric]:
    for name, description, value in (
        ("restored_tokens", "Of prompts", totals.restored_tokens),
        ("read_bytes", "Of sound entries", totals.read_bytes),
        ("read_seconds", "Summed over restores", totals.read_seconds),
        ("written_bytes", "Of new entries", totals.written_bytes),
        ("damaged_entries", "They were removed", totals.damaged_entries),
        ("failed_writes", "Pages that were not kept", totals.failed_writes),
    ):
        yield CounterMetricFamily(f"abyssal_disk_cache_{name}", description, value)


def _by_state(name: str, description: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=["state"])
    for state, value in values.items():
        family.add_metric([state], value)
    return family
