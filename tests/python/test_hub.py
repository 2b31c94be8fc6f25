"""Hub names, against a small hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

import gguf_files
import texts
from abyssal._hub_gguf import _shards
from commands import json_of, refusal_of

NAME = "owner/model"
COMMIT = "c0ffee" + "0" * 34
INDEX = "model.safetensors.index.json"
PROMPT = ("-p", "hi", "-n", 4)


class Hub(ThreadingHTTPServer):
    """Serves one model, and notes which of its files were downloaded."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = files
        self.claimed_sizes = {}
        self.downloaded = set()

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
        hub, path = self.server, urlsplit(self.path).path
        name = path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": hub.size(name), "oid": hub.digest(name)}
                for name in hub.files
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{NAME}/revision/"):
            self.answer(200, json.dumps({"id": NAME, "sha": COMMIT}).encode())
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

    monkeypatch.setitem(globals(), "COMMIT", "1" * 40)
    hub.downloaded.clear()
    hub.claimed_sizes = dict.fromkeys(gguf_hub, 2**60)  # No disk has room for a second copy.
    assert json_of("generate", f"{NAME}:Q4_K_M", *PROMPT, env=env)["token_ids"] == expected
    assert not hub.downloaded

    hub.shutdown()
    hub.server_close()
    for offline in (env, env | {"HF_HUB_OFFLINE": "1"}):
        assert json_of("generate", f"{NAME}:Q4_K_M", *PROMPT, env=offline)["token_ids"] == expected


def test_a_gguf_model_that_cannot_run_is_refused_before_its_weights(hub, gguf_hub, env):
    assert "only: Q4_K_M, Q8_0" in refusal_of("generate", f"{NAME}:Q5_0", *PROMPT, env=env)
    assert "not a GGUF file" in refusal_of("generate", f"{NAME}:Q8_0", *PROMPT, env=env)
    assert ":Q4_K_M" in refusal_of("generate", NAME, *PROMPT, env=env)
    del hub.files[max(gguf_hub)]
    fresh = env | {"HF_HUB_CACHE": env["HF_HOME"] + "/other"}
    assert "only 2 of the 3 shards" in refusal_of("generate", f"{NAME}:Q4_K_M", *PROMPT, env=fresh)
    assert not hub.downloaded


def test_a_model_published_twice_is_fetched_once():
    files = ["m-q4_0-imat.gguf", *(f"m-q4_0-imat-0000{n}-of-00002.gguf" for n in (1, 2))]
    assert _shards(NAME, "Q4_0", files) == files[:1]
