"""`abyssal info` on the configs of real models."""

import shutil

import pytest

import commands


@pytest.fixture
def config(published_data):
    return lambda model: published_data / "configs" / f"{model.replace('/', '--')}.json"


# The totals are those of transformers' models, with the routers' biases and without draft layers.
@pytest.mark.parametrize(
    ("model", "parameters", "active_billions", "weights"),
    [
        ("deepseek-ai/DeepSeek-V3", 671_026_419_200, 37, "fp8"),
        ("deepseek-ai/DeepSeek-R1", 671_026_419_200, 37, "fp8"),
        ("moonshotai/Kimi-K2-Instruct", 1_026_408_232_448, 32, "fp8"),
        ("moonshotai/Kimi-K2.5", 1_026_408_232_448, 32, "q4"),
    ],
)
def test_size(config, model, parameters, active_billions, weights):
    report = commands.json_of("info", config(model), "--cache", "bf16")
    assert report["architecture"]["parameters"] == parameters
    assert round(report["architecture"]["active_parameters"] / 1e9) == active_billions
    assert report["weights"] == weights
    assert report["memory"]["cache_per_token"] == 70_272


@pytest.mark.parametrize(
    ("model", "layers", "indexers"),
    [
        ("deepseek-ai/DeepSeek-V3.2", 61, 61),
        ("zai-org/GLM-5", 78, 78),
        ("zai-org/GLM-5.2-FP8", 78, 21),
    ],
)
def test_sparse_models_cache_index_keys(config, model, layers, indexers):
    report = commands.json_of("info", config(model), "--cache", "fp8")
    assert report["memory"]["cache_per_token"] == layers * 656 + indexers * 132


@pytest.mark.parametrize(
    ("model", "parameters", "active_billions", "entries"),
    [
        ("Flash", 284_334_567_511, 13, {4: 21, 128: 20}),
        ("Pro", 1_572_999_528_803, 49, {4: 30, 128: 31}),
    ],
)
def test_v4_grows_only_by_its_entries(config, model, parameters, active_billions, entries):
    path = config(f"deepseek-ai/DeepSeek-V4-{model}")
    report = commands.json_of("info", path, "--cache", "bf16", "--max-context", 2**20)
    assert report["architecture"]["parameters"] == parameters
    assert round(report["architecture"]["active_parameters"] / 1e9) == active_billions
    assert report["weights"] == "mxfp4"
    # An entry is 512 values. The indexer's key is 128 bytes and a scale.
    per_token = entries[4] * (1024 + 132) / 4 + entries[128] * 1024 / 128
    assert report["memory"]["cache_per_token"] == pytest.approx(per_token, rel=0.005)
    assert model != "Flash" or report["memory"]["cache"] < 8e9
    listed = report["cache_formats"]["bf16"]
    assert listed["bytes_per_token"] * 2**20 + listed["windows"] == pytest.approx(
        report["memory"]["cache"], abs=2**20
    )


@pytest.mark.parametrize("model", ["V4-Flash-0731", "V4.1-Flash"])
def test_dspark_drafts_whole_blocks(config, model):
    report = commands.json_of("info", config(f"deepseek-ai/DeepSeek-{model}"), "--draft-tokens", 5)
    assert (report["draft_layer"], report["draft_tokens"]) == ("used", 5)


def test_v41_has_its_published_sizes(config):
    path = config("deepseek-ai/DeepSeek-V4.1-Flash")
    report = commands.json_of("info", path, "--cache", "bf16", "--draft-tokens", 0)
    assert round(report["architecture"]["parameters"] / 1e9) == 552
    # A row is 256 codes, 8 scales and our checksum.
    assert report["memory"]["disk_tables"] == pytest.approx((384006168 + 384016682) * 268, abs=128)
    least = report["least_memory"]
    assert 10 << 30 < least["to_run"] < 12 << 30 < 270 << 30 < least["in_ram"] < 290 << 30
    per_token = 3 * (1024 + 132) / 2 + (1024 + 132)
    assert report["memory"]["cache_per_token"] == pytest.approx(per_token, rel=0.005)


def test_memory_follows_the_format(config):
    report = commands.json_of("info", config("deepseek-ai/DeepSeek-V3"))
    assert report["cache_formats"]["fp8"]["bytes_per_token"] == 61 * 656
    for weights, bits in {"f32": 32, "bf16": 16, "q8": 8.5, "q4": 4.5}.items():
        expected = report["architecture"]["parameters"] * bits / 8
        assert report["weight_formats"][weights]["bytes"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ("nvidia/DeepSeek-V4-Flash-NVFP4", "NVFP4"),
        ("moonshotai/Kimi-K3", "kimi_"),
    ],
)
def test_other_architectures_are_refused_by_name(config, model, named):
    assert named in commands.refusal_of("info", config(model))


def test_nvfp4_is_refused_by_name(config, tmp_path_factory):
    """Its config.json is that of a BF16 model. Only a file beside it tells otherwise."""
    folder = tmp_path_factory.mktemp("m")
    shutil.copyfile(config("nvidia/DeepSeek-V3.1-NVFP4"), folder / "config.json")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert "NVFP4" in commands.refusal_of("info", folder)
