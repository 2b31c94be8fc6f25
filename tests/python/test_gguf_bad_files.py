"""GGUF files that are broken, hostile or of a kind that we don't run."""

import struct

import numpy as np
import pytest

import engines
import gguf_files
from gguf_files import Type


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(*extents, kind=0, offset=0):
    return text(b"t") + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


ONE_BYTE = text(b"k") + struct.pack("<IB", 0, 1)
HEADERS = {
    "is truncated inside its header": [b"", header(keys=1), header(keys=1) + b"\xff" * 8],
    "is not a GGUF file": [b"<!DOCTYPE html>"],
    "Git LFS pointer": [b"version https://git-lfs.github.com/spec/v1"],
    "version 1": [header(version=1)],
    "big-endian": [header(version=3 << 24)],
    "too many tensors": [header(tensors=2**63)],
    "too many keys": [header(keys=2**40)],
    "too many array elements": [header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 0, 2**62)],
    "nested arrays": [header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1)],
    "key 'k' twice": [header(keys=2) + 2 * ONE_BYTE],
    "repeats the tensor": [header(2) + 2 * tensor(1)],
    "5 dimensions": [header(1) + tensor(1, 1, 1, 1, 1)],
    "too many tensor elements": [
        header(1) + tensor(2**32, 2**32),
        header(1) + tensor(0, 2**40, 2**40),
    ],
    "bytes before a tensor": [header(1) + tensor(1, offset=2**64 - 32)],
    "not whole blocks of Q4_K": [header(1) + tensor(128, kind=12)],
    "IQ2_K_R4 interleaves 4 at a time": [header(1) + tensor(256, kind=337)],
    "is truncated: it has": [header(1) + tensor(1000)],
    "general.alignment": [header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0)],
    "general.architecture": [
        header(),
        header(keys=1) + text(b"general.architecture") + struct.pack("<I", 8) + text(b"\xff\n"),
    ],
}


@pytest.mark.parametrize(
    ("cause", "contents"), [(cause, each) for cause, files in HEADERS.items() for each in files]
)
def test_a_broken_header(tmp_path, cause, contents):
    path = tmp_path / "model.gguf"
    path.write_bytes(contents)
    message = engines.refusal(engines.load, path)
    assert cause in message
    assert path.name in message


def test_a_header_over_the_limit_is_not_read(tmp_path):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(header(keys=1) + struct.pack("<Q", 2**35))
        file.truncate(2**36)
    assert "over the limit" in engines.refusal(engines.load, tmp_path)


def test_other_types_are_all_refused_by_name(tmp_path):
    model = gguf_files.build("qwen2", **gguf_files.WIDE_GQA)
    others = {"blk.0.ffn_up": 34, "blk.1.ffn_up": 153, "blk.1.ffn_down": 208, "blk.1.attn_q": 999}
    gguf_files.retype(model.write(tmp_path / "model.gguf"), others)
    message = engines.refusal(engines.load, tmp_path / "model.gguf")
    for expected in ("TQ1_0", "IQ2_KT", "Q8_0_R8", "number 999", *others):
        assert expected in message


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("blk.1.ffn_up_exps.weight", lambda values: values[:-1], "for expert 15"),
        ("blk.1.attn_k_b.weight", lambda values: values.transpose(0, 2, 1), "has the shape"),
        ("output_norm.weight", lambda values: values[1:], "has the shape"),
        ("blk.2.attn_norm.weight", None, "has no tensor"),
    ],
)
def test_a_tensor_that_does_not_fit(tmp_path, name, change, cause):
    model = gguf_files.build("deepseek-v3")
    values = model.tensors.pop(name)
    if change:
        model.tensors[name] = change(values)
    message = engines.refusal(engines.load, model.write(tmp_path / "model.gguf"))
    assert cause in message
    assert name in message


@pytest.mark.parametrize("name", ["blk.0.ffn_down.scale", "blk.1.attn_qkv.weight", "output.bias"])
def test_a_tensor_that_would_go_unused(tmp_path, name):
    model = gguf_files.build("qwen2")
    model.tensors[name] = np.ones(1, np.float32)
    assert name in engines.refusal(engines.load, model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("kind", "where"),
    [
        (Type.Q4_K, slice(2, 4)),
        (Type.Q2_K, slice(80, 82)),
        (Type.MXFP4, slice(17, 18)),
        (Type.IQ1_M, slice(48, 56)),
        (gguf_files.IkType.IQ2_KS, slice(0, 2)),
        (gguf_files.IkType.IQ4_KS_R4, slice(12, 16)),
    ],
)
def test_a_scale_that_is_not_a_number(tmp_path, kind, where):
    model = gguf_files.build("qwen2", **gguf_files.WIDE_GQA).quantize(lambda _: kind)
    model.tensors["output.weight"][4, where] = 255
    assert "NaN" in engines.refusal(engines.load, model.write(tmp_path / "model.gguf"))
