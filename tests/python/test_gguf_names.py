"""Finding a GGUF model on disk, and reading one that is in many files."""

import json
import resource
import shutil
import subprocess

import pytest

import checkpoints
import commands
import engines
import gguf_files
import golden
from abyssal import _core
from abyssal._runtime.options import make_options
from tensors import write_safetensors


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    "names",
    [
        ["m.gguf", "imatrix_unsloth.gguf", "m.mmproj-Q8_0.gguf", "MMPROJ-F16.gguf", "._m.gguf"],
        ["Q4/m-00001-of-00002.gguf", "Q4/m-00002-of-00002.gguf", "config.json", "imatrix.gguf"],
        ["snapshots/1f/Q4/m.gguf", ".cache/n.gguf", "MTP/mtp-m.gguf"],
        ["m.gguf", "older/m.gguf"],
        ["m.gguf.part01of10", "m.gguf.part10of10"],
        ["m.gguf.part1of12", "m.gguf.part2of12", "m.gguf.part12of12"],
        ["m.gguf", "model.safetensors.index.json"],
        ["m.gguf", "m.gguf.part1of2", "m.gguf.part2of2"],
    ],
    ids=lambda names: names[1],
)
def test_the_one_model_in_a_folder_is_found(tmp_path, names):
    touch(tmp_path, *names)
    assert _core.locate_gguf(tmp_path) == tmp_path / names[0]


def test_any_part_names_the_first_whether_or_not_numbers_are_padded(tmp_path):
    for stem, first in (("a", "1"), ("b", "01")):
        touch(tmp_path, f"{stem}.gguf.part{first}of12", f"{stem}.gguf.part12of12")
        found = _core.locate_gguf(tmp_path / f"{stem}.gguf.part12of12")
        assert found == tmp_path / f"{stem}.gguf.part{first}of12"


def test_subfolders_neither_hide_a_checkpoint_nor_choose_among_models(tmp_path):
    touch(tmp_path, "Q4/m.gguf", "Q8/m.gguf")
    message = engines.refusal(engines.load, tmp_path)
    assert "holds 2 GGUF models" in message
    assert "Q4/m.gguf" in message
    touch(tmp_path, "model.safetensors")
    assert _core.locate_gguf(tmp_path) is None


@pytest.mark.parametrize("count", [2, 12])
def test_parts_are_read_where_they_lie(tmp_path, count):
    path = gguf_files.build("deepseek-v2").write(tmp_path / "model.gguf")
    parts = gguf_files.cut_into_parts(path, count)
    for name in (parts[-1], tmp_path):
        assert golden.load("deepseek-v2").errors(engines.load(name)).max() < golden.EXACT

    parts[-1].write_bytes(parts[-1].read_bytes()[:-100])
    assert "with all its parts" in engines.refusal(engines.load, tmp_path)
    parts[1].unlink()
    assert parts[1].name in engines.refusal(engines.load, tmp_path)


def test_a_part_that_is_replaced_while_loading_is_noticed(tmp_path):
    path = gguf_files.build("qwen2").write(tmp_path / "model.gguf")
    *_, last = gguf_files.cut_into_parts(path, 2)
    shutil.copy(last, tmp_path / "other")

    def replace(done, total):
        if (tmp_path / "other").exists():
            (tmp_path / "other").replace(last)

    message = engines.refusal(_core.Engine.load, last, make_options(threads=1), replace)
    assert f"{last.name}' was changed while it was in use" in message


def write_gguf_shards(model, folder):
    gguf_files.Model(model).write(folder / "model.gguf", split_max_tensors=1)


def write_safetensors_shards(model, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config))
    shards = {name: f"{index}.safetensors" for index, name in enumerate(model.tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name, shard in shards.items():
        write_safetensors(folder / shard, {name: model.tensors[name]})


@pytest.mark.parametrize("write", [write_gguf_shards, write_safetensors_shards])
def test_more_shards_than_may_be_open(tmp_path, write):
    limit = 200
    model = checkpoints.build("qwen2", num_hidden_layers=20)
    write(model, tmp_path / "shards")
    assert len(model.tensors) > limit
    prompt = ("--token-ids", "5,6,7", "-n", 4, "--logprobs", 0, "--weights", "f32", "--json")
    process = subprocess.run(
        commands.command_line("generate", tmp_path / "shards", *prompt, "--cache", "f32"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert process.stderr == ""
    [expected] = engines.exact(model.write(tmp_path / "whole")).generate([[5, 6, 7]], 4, logprobs=0)
    logprobs = [step["logprob"] for step in json.loads(process.stdout)["logprobs"]]
    assert logprobs == [step.logprob for step in expected.logprobs]
