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


def test_memory_follows_the_format(config):
    report = commands.json_of("info", config("deepseek-ai/DeepSeek-V3"))
    assert report["cache_formats"]["fp8"]["bytes_per_token"] == 61 * 656
    for weights, bits in {"f32": 32, "bf16": 16, "q8": 8.5, "q4": 4.5}.items():
        expected = report["architecture"]["parameters"] * bits / 8
        assert report["weight_formats"][weights]["bytes"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ("deepseek-ai/DeepSeek-V4.1-Flash", "deepseek_v41"),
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
