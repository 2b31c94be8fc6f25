"""The C++ library. Its headers, in include/abyssal, document these names."""

import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Source: TypeAlias = Path | Shape
_Progress: TypeAlias = Callable[[int, int], None] | None

class Shape:
    def __init__(self, name: str, layers: int | None = None) -> None: ...

class Seat:
    rank: Final[int]
    ranks: Final[int]
    local_rank: Final[int]
    local_ranks: Final[int]

class Ranks:
    seat: Final[Seat]
    failure: Final[str | None]
    def suspect(self) -> None: ...
    def leave(self, complaint: str, /) -> bool: ...

class Options:
    weights: str
    cache: str
    device: str
    threads: int | None
    prefill_chunk: int | None
    max_context: int | None
    max_sequences: int | None
    draft_tokens: int | None
    prefix_cache: bool
    experts: str
    graphs: bool
    ranks: Ranks | None
    expert_split: str
    yarn_beta_fast: float | None
    def __copy__(self) -> Options: ...

class Sampling:
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    logit_bias: list[tuple[int, float]]

class Request:
    prompt: list[int]
    max_tokens: int | None
    sampling: Final[Sampling]
    ignore_eos: bool
    stop_token_ids: list[int]
    logprobs: int | None
    prompt_logprobs: int | None
    cache_salt: str
    def __copy__(self) -> Request: ...
    def constrain(self, allowed: Callable[[int | None], bytes], /) -> None: ...

class FinishReason(enum.Enum):
    NONE = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3

class TokenLogprob:
    token: Final[int]
    logprob: Final[float]

class Logprobs:
    chosen: Final[TokenLogprob]
    best: Final[list[TokenLogprob]]

class Event:
    request: Final[int]
    token: Final[int | None]
    logprobs: Final[Logprobs | None]
    finish_reason: Final[FinishReason]
    error: Final[str]
    constraint_failed: Final[bool]
    draft: Final[int]
    draft_accepted: Final[bool]
    cached_tokens: Final[int]
    prompt_logprobs: Final[list[Logprobs]]

class Architecture:
    model_type: Final[str]
    attention: Final[str]
    layers: Final[int]
    moe_layers: Final[int]
    hidden_size: Final[int]
    heads: Final[int]
    routed_experts: Final[int]
    experts_per_token: Final[int]
    vocab_size: Final[int]
    max_positions: Final[int]
    parameters: Final[int]
    active_parameters: Final[int]

class MemoryPlan:
    weights: Final[int]
    cache_per_token: Final[int]
    cache: Final[int]
    scratch: Final[int]
    total: Final[int]
    available: Final[int]
    weights_read_per_token: Final[int]
    host_weights: Final[int]
    host_available: Final[int]

class ModelInfo:
    architecture: Final[Architecture]
    weights: Final[str]
    cache: Final[str]
    kernels: Final[str]
    converted: Final[bool]
    threads: Final[int]
    prefill_chunk: Final[int]
    max_context: Final[int]
    max_sequences: Final[int]
    draft_tokens: Final[int]
    draft_layer: Final[str]
    prefix_cache: Final[bool]
    device: Final[str]
    cpu_expert_layers: Final[int]
    ranks: Final[int]
    memory: Final[MemoryPlan]
    stop_token_ids: Final[list[int]]
    default_sampling: Final[Sampling]

class Occupancy:
    running: Final[int]
    waiting: Final[int]
    pages: Final[int]
    used_pages: Final[int]
    cached_pages: Final[int]
    preemptions: Final[int]

class Engine:
    info: Final[ModelInfo]
    idle: Final[bool]
    failure: Final[str]
    occupancy: Final[Occupancy]
    @staticmethod
    def load(model: _Source, options: Options, progress: _Progress = None) -> Engine: ...
    def check(self, request: Request) -> None: ...
    def submit(self, request: Request) -> int: ...
    def step_into(self, events: list[Event]) -> None: ...
    def cancel(self, request: int) -> None: ...
    def pause(self, request: int, keep: bool = False) -> None: ...
    def resume(self, request: int) -> None: ...
    def set_priority(self, request: int, priority: int) -> None: ...
    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]: ...
    def draft_logits(self, tokens: Sequence[int]) -> NDArray[np.float32]: ...

class Comparison:
    reference_perplexity: Final[float]
    kl_divergence: Final[float]
    top1_agreement: Final[float]

class Evaluation:
    scored_tokens: Final[int]
    perplexity: Final[float]
    comparison: Final[Comparison | None]

class Phase(enum.Enum):
    PREFILL = 0
    DECODE = 1

class Workload:
    def __init__(self, phase: Phase, tokens: int, depth: int, batch: int, /) -> None: ...

class OperationProfile:
    operation: Final[str]
    calls: Final[int]
    seconds: Final[float]
    bytes: Final[int]
    multiply_adds: Final[int]
    least_seconds: Final[float]

class Benchmark:
    info: Final[ModelInfo]
    @staticmethod
    def load(model: _Source, options: Options, progress: _Progress = None) -> Benchmark: ...
    def tokens_per_second(self, workload: Workload, /) -> float: ...
    def profile(self, workload: Workload, ceilings: Ceilings, /) -> list[OperationProfile]: ...

class AttentionTiming:
    depth: Final[int]
    next_n: Final[int]
    indexer_seconds: Final[float]
    sparse_seconds: Final[float]
    dense_seconds: Final[float]
    indexer_multiply_adds: Final[int]

class Ceilings:
    read_bytes_per_second: Final[float]
    f32_multiply_adds_per_second: Final[float]
    int8_multiply_adds_per_second: Final[float]
    q8_multiply_adds_per_second: Final[float]

class CheckResult:
    kernels: Final[str]
    operation: Final[str]
    cases: Final[int]
    error: Final[float]
    tolerance: Final[float]
    passed: Final[bool]

class DType(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e4m3fn = 3
    int32 = 4
    int8 = 5
    uint8 = 6

class Array:
    address: Final[int]
    dtype: Final[DType]
    shape: Final[list[int]]
    strides: Final[list[int]]
    def __init__(
        self, address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], /
    ) -> None: ...
    def to_torch(self) -> Any: ...

class Operators:
    """Each method takes the arguments of include/abyssal/ops.h, with any options spread out."""

    def __init__(self, options: Options, /) -> None: ...
    def use(self, stream: int, allocate: Callable[[int], int], /) -> None: ...
    def flash_mla_with_kvcache(self, *arguments: object) -> list[Array]: ...
    def flash_mla_sparse_fwd(self, *arguments: object) -> list[Array]: ...
    def fp8_mqa_logits(self, *arguments: object) -> Array: ...
    def fp8_paged_mqa_logits(self, *arguments: object) -> Array: ...
    def lightning_indexer(self, *arguments: object) -> list[Array]: ...

def get_paged_mqa_logits_metadata(context_lens: Array, block_kv: int, num_sms: int, /) -> Array: ...
def time_attention(
    model: _Source,
    depths: Sequence[int],
    next_n: Sequence[int],
    repeats: int,
    options: Options,
    progress: _Progress = None,
) -> list[AttentionTiming]: ...
def describe(model: _Source, options: Options) -> ModelInfo: ...
def describe_for_ranks(model: _Source, options: Options, ranks: int, /) -> ModelInfo: ...
def has_mpi() -> bool: ...
def join_mpi(timeout_seconds: float, /) -> Ranks: ...
def join_through(messenger: object, rank: int, /) -> Ranks: ...
def plug_in(options: Options, make_backend: Callable[[int], object], trusted: bool, /) -> None: ...
def follow(model: _Source, options: Options, /) -> None: ...
def shape_names() -> list[str]: ...
def version() -> str: ...
def convert(model: _Source, out: Path, options: Options, progress: _Progress = None) -> None: ...
def locate_gguf(path: Path, /) -> Path | None: ...
def gguf_models_among(files: list[Path], /) -> list[Path]: ...
def gguf_siblings(path: Path, /) -> list[Path]: ...
def gguf_ends_inside_header(path: Path, /) -> bool: ...
def gguf_config(path: Path, /) -> str: ...
def gguf_tokenizer_files(path: Path, /) -> dict[str, str]: ...
def evaluate(
    engine: Engine,
    text: Sequence[int],
    window: int,
    bos: int | None = None,
    reference: Engine | None = None,
    progress: _Progress = None,
) -> Evaluation: ...
def speed_limit(
    model: _Source, options: Options, workload: Workload, ceilings: Ceilings, /
) -> float: ...
def measure_ceilings(options: Options) -> Ceilings: ...
def check_device(options: Options, progress: _Progress = None) -> list[CheckResult]: ...
