"""A converted file that is damaged before it is loaded, or changes while it is in use."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import checkpoints
import commands
import engines
import golden
from abyssal import _core
from abyssal._runtime.options import make_options
from tensors import damage_tensor, extents_of, flip_bit

FILE = "model.abyssal"
TOKENS = checkpoints.random_tokens(9)

OTHER_BUS_ERROR = """
import mmap, sys, tempfile, abyssal
llm = abyssal.LLM(sys.argv[1], max_context=64)
with tempfile.TemporaryFile() as file:
    file.truncate(4096)
    mapping = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapping[0]
"""


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("m") / "m"
    return shutil.copytree(golden.FOLDER / f"format-v{request.param}", folder) / FILE


with_checksums = pytest.mark.parametrize("file", [2], indirect=True)


@with_checksums
def test_a_flipped_bit_at_either_end_of_any_tensor_is_named(file):
    weights = extents_of(file)
    del weights["checksums"]
    for name, (begin, end) in weights.items():
        for offset in (begin, end - 1):
            flip_bit(file, offset)
            message = engines.refusal(engines.bare, file.parent)
            assert f"tensor {name!r} in {str(file)!r} is damaged" in message
            flip_bit(file, offset)
    assert np.isfinite(engines.bare(file.parent).logits(TOKENS)).all()


@with_checksums
def test_a_flipped_bit_before_the_weights_is_noticed(file):
    _, end = extents_of(file)["checksums"]
    for offset in [*range(0, end, 97), end - 1]:
        flip_bit(file, offset)
        assert FILE in engines.refusal(engines.bare, file.parent), offset
        flip_bit(file, offset)


@with_checksums
def test_a_changed_version_does_not_turn_the_checks_off(file):
    file.write_bytes(file.read_bytes().replace(b'"format_version":"2"', b'"format_version":"1"'))
    assert FILE in engines.refusal(engines.bare, file.parent)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_piece_of_a_large_tensor_is_checked(tmp_path, threads):
    source = checkpoints.build("qwen2", vocab_size=4000).write(tmp_path / "source")
    file = tmp_path / "m" / FILE
    _core.convert(source, file.parent, make_options(weights="f32", threads=threads))
    name, (begin, end) = max(extents_of(file).items(), key=lambda each: each[1][1] - each[1][0])
    assert end - begin > 2 << 18
    for offset in [*range(begin, end, 1 << 17), end - 1]:
        flip_bit(file, offset)
        assert repr(name) in engines.refusal(engines.bare, file.parent, threads=threads)
        flip_bit(file, offset)


@with_checksums
def test_a_command_refuses_a_copy_that_ends_in_zeros(file):
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert "is damaged" in commands.refusal_of("generate", file.parent, "--token-ids", "5,6")


def truncate(file):
    os.truncate(file, 4096)


def overwrite(file):
    damage_tensor(file, 3)


@pytest.mark.parametrize("change", [truncate, overwrite])
def test_a_change_in_use_fails_every_later_request(file, change):
    llm, engine = engines.load(file.parent), engines.bare(file.parent)
    llm.generate([TOKENS], 2)
    assert engine.failure == ""
    change(file)
    assert f"{str(file)!r} was changed" in engine.failure  # With no step in between.
    assert engines.refusal(engine.logits, TOKENS) == engine.failure
    for _ in range(2):
        assert engine.failure in engines.refusal(llm.generate, [TOKENS], 2)


def test_a_write_whose_time_is_put_back_is_noticed(file):
    before = file.stat()
    engine = engines.bare(file.parent)
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # That clock may be coarse.
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "was changed" in engines.refusal(engine.logits, TOKENS)
    assert FILE in engine.failure


def test_what_leaves_the_bytes_alone_is_harmless(file):
    engine = engines.bare(file.parent)
    expected = engine.logits(TOKENS)
    moved = file.with_name("moved")
    for action in (
        file.read_bytes,
        lambda: file.open("r+b").close(),
        lambda: file.chmod(0o400),
        lambda: moved.hardlink_to(file),
        lambda: file.with_name("config.json").rename(file),
        moved.unlink,
    ):
        action()
        assert engine.failure == ""
        assert np.array_equal(engine.logits(TOKENS), expected)


@with_checksums
@pytest.mark.parametrize("flags", [[], ["-X", "faulthandler"]])
def test_a_bus_error_elsewhere_goes_where_it_did(file, flags):
    command = [sys.executable, *flags, "-c", OTHER_BUS_ERROR, file.parent]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == -signal.SIGBUS
    assert ("Bus error" in process.stderr) == bool(flags)
