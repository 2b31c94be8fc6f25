"""What converters leave out of a GGUF file, or say in ways of their own."""

import json

import pytest

import engines
import gguf_files
import golden
from abyssal import _core
from abyssal._runtime.options import make_options
from commands import output_of

BETA_FAST = ".rope.scaling.yarn_beta_fast"


def assert_golden(path, name, **options):
    assert golden.load(name).errors(engines.load(path, **options)).max() < golden.EXACT


def kimi(**keys):
    """With the factor and the epsilon that K2-Instruct-0905, K2-Thinking and K2.5 share."""
    usual = {
        "tokenizer.ggml.pre": "kimi-k2",
        ".rope.scaling.factor": 64.0,
        ".attention.layer_norm_rms_epsilon": 1e-5,
        BETA_FAST: None,
    }
    return gguf_files.build("deepseek-v3", num_nextn_predict_layers=0).set(usual | keys)


@pytest.mark.parametrize(
    ("keys", "file", "beta_fast"),
    [
        ({".rope.scaling.factor": 32.0}, "model", 1),
        ({".attention.layer_norm_rms_epsilon": 1e-6}, "model", 1),
        ({"general.name": "Kimi K2 Instruct 0905 BF16"}, "model", 1),
        ({"general.name": "1f3a", "general.base_model.0.name": "Kimi K2 Thinking"}, "model", 1),
        ({}, "Kimi-K2-Thinking-Q4_0", 1),
        ({}, "Kimi-K2.5.Q4_0", 32),
        ({"general.name": "Kimi-K2.6"}, "Kimi-K2-Thinking", 32),
        ({"general.name": "Kimi K2 Thinking", BETA_FAST: 8.0}, "model", 8),
        ({"tokenizer.ggml.pre": "deepseek-v3"}, "Kimi-K2-Thinking", 32),
    ],
)
def test_kimis_ramp_follows_what_else_the_file_says(tmp_path, keys, file, beta_fast):
    config = json.loads(_core.gguf_config(kimi(**keys).write(tmp_path / f"{file}.gguf")))
    assert config["rope_scaling"]["beta_fast"] == beta_fast


def test_a_kimi_that_could_be_either_needs_the_flag(tmp_path):
    path = kimi().write(tmp_path / "Kimi-K2-5.5bpw.gguf")
    assert "--yarn-beta-fast 1" in engines.refusal(engines.load, path)

    def logits(model, **options):
        return engines.load(model, **options).logits(range(40)).tolist()

    expected = logits(kimi(**{BETA_FAST: 1.0}).write(tmp_path / "keyed.gguf"))
    assert logits(path, yarn_beta_fast=1) == expected != logits(path, yarn_beta_fast=32)
    output_of("convert", path, tmp_path / "converted", "--yarn-beta-fast", 1)
    assert logits(tmp_path / "converted") == expected


def test_the_flag_is_refused_where_it_would_do_nothing(tmp_path, checkpoint):
    path = gguf_files.build("qwen2").write(tmp_path / "model.gguf")
    assert "does not use YaRN" in engines.refusal(engines.load, path, yarn_beta_fast=1)
    assert "above 0" in engines.refusal(engines.load, path, yarn_beta_fast=0)
    folder = checkpoint("deepseek-v3")
    assert "only for GGUF" in engines.refusal(engines.load, folder, yarn_beta_fast=1)


@pytest.mark.parametrize("declared", [None, 1])
@pytest.mark.parametrize("counted", [False, True])
def test_the_tensors_tell_a_draft_layer_from_the_last_layer(tmp_path, declared, counted):
    model = gguf_files.build("deepseek-v3")
    model.set({".block_count": 3 + counted, ".nextn_predict_layers": declared})
    path = model.write(tmp_path / "with.gguf")
    assert_golden(path, "deepseek-v3", draft_tokens=1)

    model.tensors = {name: each for name, each in model.tensors.items() if "blk.3." not in name}
    path = model.write(tmp_path / "without.gguf")
    if counted and not declared:
        assert "has no tensor 'blk.3." in engines.refusal(engines.load, path)
    else:
        assert_golden(path, "deepseek-v3")


def test_a_draft_layer_of_a_type_that_is_not_run_is_left_out(tmp_path):
    path = gguf_files.build("deepseek-v3").write(tmp_path / "model.gguf")
    gguf_files.retype(path, {"blk.3.nextn.eh_proj": gguf_files.Type.TQ2_0})
    assert_golden(path, "deepseek-v3")
    assert "TQ2_0" in engines.refusal(engines.load, path, draft_tokens=1)


def test_layers_beyond_the_count_are_not_dropped(tmp_path):
    path = gguf_files.build("deepseek-v2").set({".block_count": 2}).write(tmp_path / "model.gguf")
    assert "tensors named blk.2" in engines.refusal(engines.load, path)


@pytest.mark.parametrize("fused", [False, True])
def test_ollamas_glm(tmp_path, fused):
    model = gguf_files.build("glm", fused)
    model.architecture = "glm4moelite"
    model.keys = {key.replace("deepseek2", "glm4moelite"): each for key, each in model.keys.items()}
    model.set({"general.architecture": "glm4moelite"})
    if not fused:  # Its converter has the two pairs of widths the other way round.
        for width in ("key", "value"):
            old, new = (f"glm4moelite.attention.{width}_length{form}" for form in ("", "_mla"))
            model.keys[old], model.keys[new] = model.keys[new], model.keys[old]
    assert_golden(model.write(tmp_path / "model.gguf"), "glm")


def default_sampling(path):
    sampling = _core.describe(path, make_options()).default_sampling
    return sampling.temperature, sampling.top_p, sampling.top_k


@pytest.mark.parametrize(
    ("variant", "splitting", "name", "advice"),
    [
        ("deepseek-v2-lite", "deepseek-llm", "model", (0.3, 0.95, None)),
        ("deepseek-v3", "deepseek-v3", "DeepSeek R1 BF16", (0.6, 0.95, None)),
        ("deepseek-v3", "deepseek-v3", "Deepseek-V3-0324", (0.3, None, None)),
        ("deepseek-v3", "deepseek-v3", "DeepSeek V3.1 Terminus", (0.6, 0.95, None)),
        ("deepseek-v3", "deepseek-v3", "DeepSeek V3.2", (1, 0.95, None)),
        ("deepseek-v3.2", "deepseek-v3", "DeepSeek-V3.2-Exp", (0.6, 0.95, None)),
        ("deepseek-v3.2", "deepseek-v3", "model", (1, 0.95, None)),
        ("deepseek-v3", "kimi-k2", "Kimi K2 Instruct", (0.6, None, None)),
        ("deepseek-v3", "kimi-k2", "Kimi K2 Thinking", (1, None, None)),
        ("deepseek-v3", "kimi-k2", "Kimi K2.5", (1, 0.95, None)),
        ("glm", "glm4", "model", (1, 0.95, None)),
        ("youtu", "youtu", "model", (1, 0.95, 20)),
        ("llama", "llama-bpe", "DeepSeek R1 Distill Llama 8B", (0.6, 0.95, None)),
        ("qwen3", "qwen2", "Qwen3 8B", (0.6, 0.95, 20)),
        ("llama", "smollm", "SmolLM2 135M", (None, None, None)),
        ("moonlight", "kimi-k2", "Moonlight", (None, None, None)),
    ],
)
def test_sampling_is_as_the_publisher_advises(tmp_path, variant, splitting, name, advice):
    model = gguf_files.build(variant).set({"tokenizer.ggml.pre": splitting, "general.name": name})
    assert default_sampling(model.write(tmp_path / "model.gguf")) == pytest.approx(advice)


def test_the_files_own_sampling_comes_first_and_survives_conversion(tmp_path):
    model = gguf_files.build("deepseek-v3").add_vocabulary(tokenizer_pre="deepseek-v3")
    path = model.set({"general.sampling.top_p": 0.5}).write(tmp_path / "model.gguf")
    _core.convert(path, tmp_path / "converted", make_options())
    assert default_sampling(tmp_path / "converted") == pytest.approx((0.6, 0.5, None))
    model.set({"general.sampling.top_p": None, "general.sampling.temp": 0.0})
    assert default_sampling(model.write(path)) == (0, None, None)
