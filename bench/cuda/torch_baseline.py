"""Times plain PyTorch on the shapes of abyssal_gpu_bench, and cuBLAS's ceiling.

It needs only torch. Every sequence has the mean length and lies in one piece, which favours it.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

HEADS, INDEX_HEADS, TOP_K = 128, 64, 2048


def report(name: str, work: Callable[[], object], moved: float, multiply_adds: float) -> None:
    seconds = Timer("work()", globals={"work": work}).blocked_autorange().median
    rates = f"{moved / seconds / 1e9:7.0f} {2 * multiply_adds / seconds / 1e12:7.1f}"
    print(f"{name:52} {1e6 * seconds:10.1f} {rates}", flush=True)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def attend(q: Tensor, records: Tensor) -> Tensor:
    return (q @ records.mT * 576**-0.5).softmax(-1) @ records[..., :512]


def ceilings(size: int) -> None:
    source, target = random(8, size, size), random(8, size, size)
    report("copy", lambda: target.copy_(source), 2 * source.nbytes, 0)
    report(f"BF16 product, {size} cubed", lambda: source[0] @ source[1].T, 6 * size**2, size**3)


def dense_decode(batch: int, heads: int, rows: int, length: int) -> None:
    q, cache = random(batch, rows * heads, 576), random(batch, length, 576)
    name = f"dense decode, {batch} x {length}, {heads} heads, s_q {rows}"
    report(name, lambda: attend(q, cache), cache.nbytes, 1088 * heads * rows * batch * length)


def sparse(name: str, queries: int, length: int) -> None:
    q, cache = random(queries, HEADS, 576), random(length, 576)
    indices = torch.randint(length, (queries, TOP_K))
    pairs = queries * TOP_K
    report(name, lambda: attend(q, cache[indices]), 1152 * pairs, 1088 * HEADS * pairs)


def indexer(batch: int, next_n: int, length: int) -> None:
    q, weights = random(batch, next_n * INDEX_HEADS, 128), random(batch, next_n, 1, INDEX_HEADS)
    keys, scales = random(batch, length, 128).to(torch.float8_e4m3fn), random(batch, 1, 1, length)

    def score() -> Tensor:
        dots = (q @ keys.bfloat16().mT).relu_().unflatten(1, (next_n, INDEX_HEADS))
        return weights @ dots * scales

    name = f"paged indexer, {batch} x {length}, next_n {next_n}"
    report(name, score, 132 * batch * length, 8192 * next_n * batch * length)


def linear(rows: int, outputs: int, columns: int) -> None:
    x, weight = random(rows, columns), random(outputs, columns)
    name = f"linear bf16, {rows} x {outputs} x {columns}"
    report(name, lambda: x @ weight.T, weight.nbytes, rows * outputs * columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)

    def shrunk(*sizes: int) -> list[int]:
        return [max(size // arguments.shrink, 1) for size in sizes]

    print(f"{'':52} {'us':>10} {'GB/s':>7} {'TFLOPS':>7}")
    ceilings(*shrunk(8192))
    batch, queries = shrunk(128, 4096)
    for length in shrunk(4096, 32768):
        for heads, rows in ((16, 1), (16, 2), (HEADS, 1), (HEADS, 2)):
            dense_decode(batch, heads, rows, length)
    [length] = shrunk(32768)
    sparse(f"sparse BF16 decode, {batch} x {TOP_K} of {length}, s_q 2", 2 * batch, batch * length)
    for length in shrunk(8192, 131072):
        sparse(f"sparse prefill, {queries} x {TOP_K} of {length}", queries, length)
    for length in shrunk(8192, 65536):
        for next_n in (1, 2, 3, 4):
            indexer(2 * batch, next_n, length)
    for rows in shrunk(1, 16, 128, 4096):
        linear(rows, *shrunk(7168, 16384))


if __name__ == "__main__":
    main()
