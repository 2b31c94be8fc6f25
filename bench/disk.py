"""The page cache, and what a disk can do with one file."""

import mmap
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_MIB = 1 << 20


def make_cold(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_rate(path: Path, seconds: float = 1) -> float:
    """Bytes a second of direct reads from random places, in the best of a few ways."""
    return max(
        _read_rate(path, *way, seconds) for way in ((8, _MIB), (4, 8 * _MIB), (16, 2 * _MIB))
    )


def read_rate_beside_work(path: Path) -> float:
    """While every core spins at the lowest priority. A virtual disk may share the host's cores."""
    spin = ("chrt", "--idle", "0", "sh", "-c", "while :; do :; done")
    spinners = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        return read_rate(path)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def _read_rate(path: Path, readers: int, size: int, seconds: float) -> float:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    places = path.stat().st_size // size
    buffers = [_huge_pages(max(size, 2 * _MIB)) for _ in range(readers)]
    for buffer in buffers:
        buffer.write(bytes(len(buffer)))
    start = time.perf_counter()

    def read(buffer: mmap.mmap) -> int:
        done = 0
        while time.perf_counter() < start + seconds:
            done += os.preadv(
                descriptor, [memoryview(buffer)[:size]], random.randrange(places) * size
            )
        return done

    with ThreadPoolExecutor(readers) as pool:
        total = sum(pool.map(read, buffers))
    os.close(descriptor)
    return total / (time.perf_counter() - start)


def seconds_to_read(path: Path) -> float:
    """Into fresh memory, in huge pages and on one thread."""
    start = time.perf_counter()
    with _huge_pages(path.stat().st_size) as memory, path.open("rb", buffering=0) as file:
        with memoryview(memory) as view:
            while file.readinto(view[file.tell() :]):
                pass
        return time.perf_counter() - start


def wake_memory(size: int) -> None:
    """A virtual machine may be slow to get back memory that has been free for a while."""
    with _huge_pages(size) as memory:
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def _huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
