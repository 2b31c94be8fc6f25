"""Hub names, against a small hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import checkpoints
import engines
import gguf_files
import texts
import v41_gguf
from abyssal._models.hub_gguf import _shards
from abyssal._models.hub_name import HubName, parse_hub_name
from commands import json_of, output_of, refusal_of

NAME = "owner/model"
COMMIT = "c0ffee" + "0" * 34
INDEX = "model.safetensors.index.json"
PROMPT = ("-p", "hi", "-n", 4)


class Hub(ThreadingHTTPServer):
    """Serves one model, and notes which of its files were downloaded."""

    request_queue_size = 64

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = files
        self.claimed_sizes = {}
        self.downloaded = set()
        self.honours_ranges = True
        self.ranges = []
        self.revisions = {"main"}

    def size(self, name):
        return self.claimed_sizes.get(name, len(self.files[name]))

    def digest(self, name):
        return hashlib.sha1(self.files[name]).hexdigest()

    def edit_json(self, name, changes):
        self.files[name] = json.dumps(json.loads(self.files[name]) | changes).encode()

    def downloaded_weights(self):
        return {name for name in self.downloaded if name.endswith(".safetensors")}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = re.sub(f"^/{NAME}/resolve/[^/]+/", "", path)
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": hub.size(name), "oid": hub.digest(name)}
                for name in hub.files
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{NAME}/revision/"):
            if path.rpartition("/")[2] in {COMMIT, *hub.revisions}:
                self.answer(200, json.dumps({"id": NAME, "sha": COMMIT}).encode())
            else:
                self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif name in hub.files and "Range" in self.headers and hub.honours_ranges:
            size = int(self.headers["Range"].removeprefix("bytes=0-")) + 1
            hub.ranges.append((name, size))
            self.answer(206, hub.files[name][:size])
        elif name in hub.files:
            if self.command == "GET" and "Range" not in self.headers:
                hub.downloaded.add(name)
            headers = {"ETag": hub.digest(name), "X-Linked-Size": hub.size(name)}
            self.answer(200, hub.files[name], headers | {"X-Repo-Commit": COMMIT})
        else:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder):
    unwanted = ("modeling.py", "pytorch_model.bin", "other.safetensors", "onnx/config.json")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with Hub(files | {name: name.encode() for name in unwanted}) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def env(hub, tmp_path):
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }


def test_only_the_files_that_are_read_are_downloaded(folder, hub, env):
    expected = json_of("generate", folder, *PROMPT)["token_ids"]
    assert json_of("generate", NAME, *PROMPT, env=env)["token_ids"] == expected
    assert hub.downloaded == {path.name for path in folder.iterdir()}

    hub.shutdown()
    hub.server_close()
    assert json_of("generate", NAME, *PROMPT, env=env)["token_ids"] == expected


def test_info_downloads_only_the_config(hub, env):
    assert json_of("info", NAME, env=env)["architecture"]["model_type"] == "deepseek_v3"
    assert hub.downloaded == {"config.json"}
    offline = env | {"HF_HUB_OFFLINE": "1"}
    assert "not wholly in the hub's cache" in refusal_of("generate", NAME, *PROMPT, env=offline)

    assert json_of("list", env=env) == []
    weights = Path(output_of("pull", NAME, env=env).strip()).glob("*.safetensors")
    size = sum(path.stat().st_size for path in weights)
    assert json_of("list", env=env) == [{"name": NAME, "bytes": size}]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {
                "hidden_size": 32768,
                "intermediate_size": 2**18,
                "vocab_size": 2**20,
                "num_hidden_layers": 200,
                "first_k_dense_replace": 200,
            },
            "of memory",
        ),
        ({"model_type": "mamba"}, "mamba"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, env, changes, cause):
    hub.edit_json("config.json", changes)
    assert cause in refusal_of("generate", NAME, *PROMPT, env=env)
    assert not hub.downloaded_weights()


def test_a_model_too_big_for_the_disk_is_refused_before_its_weights(hub, env):
    hub.claimed_sizes["model-00003-of-00003.safetensors"] = 2**60
    assert "of disk" in refusal_of("generate", NAME, *PROMPT, env=env)
    assert not hub.downloaded_weights()


@pytest.mark.parametrize("shard", ["modeling.py", "../other.safetensors", "absent.safetensors"])
def test_an_index_cannot_ask_for_other_files(hub, env, shard):
    hub.edit_json(INDEX, {"weight_map": {"lm_head.weight": shard}})
    assert shard in refusal_of("generate", NAME, *PROMPT, env=env)
    assert all(name.endswith(".json") for name in hub.downloaded)


def test_a_mistyped_path_that_looks_like_a_hub_name(env):
    assert "models/typo is not a file or a folder" in refusal_of("info", "models/typo", env=env)


@pytest.fixture
def gguf_hub(hub, tmp_path):
    """Returns the shards of its Q4_K_M."""
    model = gguf_files.build("llama", vocab_size=texts.VOCAB_SIZE).add_vocabulary()
    first = model.write(tmp_path / "Q4_K_M" / "model-Q4_K_M.gguf", split_max_tensors=10)
    shards = {f"Q4_K_M/{path.name}": path.read_bytes() for path in first.parent.iterdir()}
    others = ("model-UD-Q4_K_M.gguf", "model.Q8_0.gguf", "mmproj-Q4_K_M.gguf", "mtp-Q4_K_M.gguf")
    hub.files = shards | {name: name.encode() for name in others}
    return set(shards)


def test_a_gguf_model_is_chosen_by_its_type(hub, gguf_hub, env, tmp_path, monkeypatch):
    assert json_of("info", f"{NAME}:Q4_K_M", env=env)["architecture"]["model_type"] == "llama"
    assert not hub.downloaded
    expected = json_of("generate", tmp_path / "Q4_K_M", *PROMPT)["token_ids"]
    assert json_of("generate", f"{NAME}:q4_k_m", *PROMPT, env=env)["token_ids"] == expected
    assert hub.downloaded == gguf_hub
    size = sum(len(hub.files[name]) for name in gguf_hub)
    assert json_of("list", env=env) == [{"name": f"{NAME}/{min(gguf_hub)}", "bytes": size}]

    monkeypatch.setitem(globals(), "COMMIT", "1" * 40)
    hub.downloaded.clear()
    hub.claimed_sizes = dict.fromkeys(gguf_hub, 2**60)  # No disk has room for a second copy.
    assert json_of("generate", f"{NAME}:Q4_K_M", *PROMPT, env=env)["token_ids"] == expected
    assert not hub.downloaded

    hub.shutdown()
    hub.server_close()
    for offline in (env, env | {"HF_HUB_OFFLINE": "1"}):
        assert json_of("generate", f"{NAME}:Q4_K_M", *PROMPT, env=offline)["token_ids"] == expected


def test_v41_is_described_by_its_headers_and_not_taken_for_its_drafter(hub, env, tmp_path):
    model = v41_gguf.ds4(checkpoints.build("deepseek-v4.1-fp4"))
    model.write(tmp_path / "Q2" / "V4.1-Q2.gguf", split_max_tensors=100)
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "Q2").iterdir()}
    hub.files["dspark-V4.1-Q2.gguf"] = b"GGUF"
    assert json_of("info", NAME, env=env)["architecture"]["model_type"] == "deepseek_v41"
    assert not hub.downloaded


def test_a_gguf_model_that_cannot_run_is_refused_before_its_weights(hub, gguf_hub, env):
    assert "only: Q4_K_M, Q8_0" in refusal_of("generate", f"{NAME}:Q5_0", *PROMPT, env=env)
    assert "not a GGUF file" in refusal_of("generate", f"{NAME}:Q8_0", *PROMPT, env=env)
    del hub.files[max(gguf_hub)]
    fresh = env | {"HF_HUB_CACHE": env["HF_HOME"] + "/other"}
    assert "only 2 of the 3 shards" in refusal_of("generate", f"{NAME}:Q4_K_M", *PROMPT, env=fresh)
    assert not hub.downloaded


def test_a_model_published_twice_is_fetched_once():
    files = ["m-q4_0-imat.gguf", *(f"m-q4_0-imat-0000{n}-of-00002.gguf" for n in (1, 2))]
    assert _shards(NAME, "Q4_0", files) == files[:1]


@pytest.mark.parametrize(
    ("typed", "revision", "folder", "choice"),
    [
        ("o/m", "main", "", ""),
        ("o/m:Q4_0", "main", "", "Q4_0"),
        ("o/m:m.gguf", "main", "", "m.gguf"),
        ("o/m/m.gguf.part1of2", "main", "", "m.gguf.part1of2"),
        ("o/m/UD-Q2_K/m.gguf", "main", "UD-Q2_K/", "m.gguf"),
        ("o/m/V3.1/", "main", "V3.1/", ""),
        ("o/m/small:Q8_0", "main", "small/", "Q8_0"),
        ("hf.co/o/m:latest", "main", "", ""),
        ("hf.co/o/m:UD-Q2_K_XL", "main", "", "UD-Q2_K_XL"),
        ("hf://o/m@v2/m.gguf", "v2", "", "m.gguf"),
        ("https://hf.co/o/m#usage", "main", "", ""),
        ("https://hf.co/o/m?show_file_info=Q8_0%2Fm.gguf", "main", "Q8_0/", "m.gguf"),
        ("https://huggingface.co/o/m/tree/main", "main", "", ""),
        ("https://huggingface.co/o/m/tree/refs%2Fpr%2F3/Q8_0", "refs/pr/3", "Q8_0/", ""),
        ("https://huggingface.co/o/m/blob/c0ffee/README.md", "c0ffee", "", ""),
        ("https://huggingface.co/o/m/resolve/main/a/m.gguf?download=true", "main", "a/", "m.gguf"),
    ],
)
def test_names_as_people_type_them(typed, revision, folder, choice):
    assert parse_hub_name(typed) == HubName(typed, "o/m", revision, folder, choice)


@pytest.mark.parametrize(
    "typed", ["m", "/o/m", "o/m/../x.gguf", "o/m/a.gguf:Q4_0", "https://example.com/o/m", "hf.co/o"]
)
def test_other_texts_are_no_hub_names(typed):
    assert parse_hub_name(typed) is None


@pytest.mark.parametrize(
    ("choice", "files", "chosen"),
    [
        ("", ["m-Q2_K.gguf", "m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], [3]),
        ("", ["m-Q2_K.gguf", "m-Q8_0.gguf"], [1]),
        ("", ["imatrix_unsloth.gguf", "m.mmproj-Q8_0.gguf", "m-IQ2_K.gguf"], [2]),
        ("Q6_K", ["m.Q6_K.gguf.part1of2", "m.Q6_K.gguf.part2of2", "m.Q8_0.gguf"], [0, 1]),
        ("m-00002-of-00002.gguf", ["a/m-00001-of-00002.gguf", "a/m-00002-of-00002.gguf"], [0, 1]),
        ("m-imatrix.gguf", ["m-Q4_K_M.gguf", "m-imatrix.gguf"], [1]),
    ],
)
def test_which_files_are_chosen(choice, files, chosen):
    assert _shards(NAME, choice, files) == [files[index] for index in chosen]


@pytest.mark.parametrize("choice", ["", "q4_k_m"])
def test_two_models_of_one_type_are_not_chosen_between(choice):
    files = ["big-model-Q4_K_M.gguf", "draft-Q4_K_M.gguf"]
    message = engines.refusal(_shards, NAME, choice, files)
    assert all(file in message for file in files)


def test_every_type_that_is_offered_can_be_chosen():
    types = ["IQ4_K", "Q4_K_M-V2", "UD-Q2_K_XL", "i1-Q2_K", "smol-IQ4_K"]
    models = [f"Qwen-V3.1-{kind}.gguf" for kind in types]
    files = [*models, "imatrix_unsloth.gguf", "../m-Q5_0.gguf", "/m-Q5_0.gguf"]
    assert engines.refusal(_shards, NAME, "Q5_0", files).endswith(f"only: {', '.join(types)}")
    assert [_shards(NAME, kind, files)[0] for kind in types] == models
    assert "no file m-Q5_0.gguf" in engines.refusal(_shards, NAME, "m-Q5_0.gguf", files)
    del files[1]
    assert "one of these types: IQ4_K, UD" in engines.refusal(_shards, NAME, "", files)


def test_a_repository_with_no_type(hub, gguf_hub, env, tmp_path):
    hub.files |= {"config.json": b"{}", INDEX: b"{}"}
    expected = json_of("generate", tmp_path / "Q4_K_M", *PROMPT)["token_ids"]
    for online in (env, env | {"HF_HUB_OFFLINE": "1"}):
        assert json_of("generate", NAME, *PROMPT, env=online)["token_ids"] == expected
    assert hub.downloaded == gguf_hub


def test_the_address_of_a_part_in_another_revision(hub, env, tmp_path):
    path = gguf_files.build("llama").write(tmp_path / "model.Q8_0.gguf")
    prompt = ("--token-ids", "5,6", "-n", 4)
    expected = json_of("generate", path, *prompt)["token_ids"]
    hub.files = {part.name: part.read_bytes() for part in gguf_files.cut_into_parts(path, 2)}
    hub.revisions, hub.honours_ranges = {"v2"}, False
    address = f"{env['HF_ENDPOINT']}/{NAME}/blob/v2/{path.name}.part2of2"
    for online in (env, env | {"HF_HUB_OFFLINE": "1"}):
        assert json_of("generate", address, *prompt, env=online)["token_ids"] == expected
    assert "has no revision v3" in refusal_of("info", address.replace("/v2/", "/v3/"), env=env)


def test_a_checkpoint_in_a_subfolder(folder, hub, env):
    hub.files = {f"small/{name}": contents for name, contents in hub.files.items()}
    expected = json_of("generate", folder, *PROMPT)["token_ids"]
    address = f"{env['HF_ENDPOINT']}/{NAME}/tree/main/small"
    assert json_of("generate", address, *PROMPT, env=env)["token_ids"] == expected
    assert hub.downloaded == {f"small/{path.name}" for path in folder.iterdir()}


@pytest.mark.parametrize(("tensors_each", "sizes"), [(1, [4096]), (100, [4096, 32768])])
def test_only_as_much_of_a_later_shard_is_fetched_as_its_header_needs(
    hub, env, tmp_path, tensors_each, sizes
):
    model = gguf_files.build("llama", num_hidden_layers=tensors_each // 10 + 1)
    options = {"split_max_tensors": tensors_each, "small_first_shard": True}
    shards = sorted(model.write(tmp_path / "shards" / "model.gguf", **options).parent.iterdir())
    hub.files = {shard.name: shard.read_bytes() for shard in shards}
    assert json_of("info", NAME, env=env)["architecture"]["model_type"] == "llama"
    assert [size for name, size in hub.ranges if name == shards[1].name] == sizes
    assert len(hub.ranges) == len(shards) + len(sizes) - 1
    assert not hub.downloaded
