"""The engine's options, from a caller's arguments."""

import copy

from abyssal import _core, _ranks, _torch_options
from abyssal._arguments import flag, integer, number, optional, text, wrong

# From the most precise to the least.
WEIGHT_FORMATS = ("f32", "bf16", "fp8", "q8", "q4")
CACHE_FORMATS = ("f32", "bf16", "fp8", "q8")


def make_options(
    *,
    weights: object = "auto",
    cache: object = "auto",
    device: object = "cpu",
    threads: object = None,
    draft_tokens: object = "auto",
    prefill_chunk: object = None,
    max_context: object = None,
    max_sequences: object = None,
    prefix_cache: object = False,
    experts: object = "auto",
    graphs: object = True,
    ranks: object = None,
    expert_split: object = "width",
    rank_timeout: object = _ranks.DEFAULT_TIMEOUT,
    row_buckets: object = None,
    page_buckets: object = None,
    warm_up: object = None,
    yarn_beta_fast: object = None,
) -> _core.Options:
    options = _core.Options()
    options.weights = text("weights", weights)
    options.cache = text("cache", cache)
    options.device = text("device", device)
    options.threads = optional(integer, "threads", threads)
    options.draft_tokens = _draft_count(draft_tokens)
    options.prefill_chunk = optional(integer, "prefill_chunk", prefill_chunk)
    options.max_context = optional(integer, "max_context", max_context)
    options.max_sequences = optional(integer, "max_sequences", max_sequences)
    options.prefix_cache = flag("prefix_cache", prefix_cache)
    options.experts = text("experts", experts)
    options.graphs = flag("graphs", graphs)
    options.expert_split = text("expert_split", expert_split)
    options.yarn_beta_fast = optional(number, "yarn_beta_fast", yarn_beta_fast)
    options.ranks = _ranks.join(ranks, rank_timeout, options.device)
    rows = _torch_options.buckets("row_buckets", row_buckets)
    pages = _torch_options.buckets("page_buckets", page_buckets)
    warms = optional(flag, "warm_up", warm_up)
    if options.device.startswith(_torch_options.PREFIX):
        opened = _torch_options.open_device(options.device, options.ranks is not None)
        from abyssal._torch.device import plug_in

        plug_in(options, opened, rows, pages, warms)
    return options


def with_formats(
    options: _core.Options, *, weights: str | None = None, cache: str | None = None
) -> _core.Options:
    changed = copy.copy(options)
    changed.weights = options.weights if weights is None else text("weights", weights)
    changed.cache = options.cache if cache is None else text("cache", cache)
    return changed


def _draft_count(value: object) -> int | None:
    if not isinstance(value, str):
        return integer("draft_tokens", value)
    if value != "auto":
        raise wrong("draft_tokens", '"auto" or a count', value)
    return None
