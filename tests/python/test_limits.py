"""The edges of the vocabulary, the context, memory and the numbers themselves."""

import math
import os
import resource

import numpy as np
import pytest

import checkpoints
import engines
import golden
from checkpoints import random_tokens
from tensors import encode, write_container

CONTEXT = 100


def reply(llm, prompt, max_tokens=8):
    [completion] = llm.generate([prompt], max_tokens=max_tokens, temperature=0, ignore_eos=True)
    return completion


@pytest.fixture(params=["option", "config", "config with a larger cache"])
def short_context(request, tmp_path):
    if request.param == "option":
        return engines.load(checkpoints.build("glm").write(tmp_path), max_context=CONTEXT)
    model = checkpoints.build("glm", max_position_embeddings=CONTEXT)
    return engines.load(
        model.write(tmp_path), max_context=None if request.param == "config" else 512
    )


@pytest.mark.parametrize("token", [-1, 96, 2**31 - 1, 2**32 + 5])
def test_token_outside_the_vocabulary(checkpoint, token):
    llm = engines.exact(checkpoint("deepseek-v3"))
    assert str(token) in engines.refusal(llm.logits, [5, token])
    assert str(token) in engines.refusal(llm.generate, [[5, 6], [5, token]])
    assert golden.load("deepseek-v3").errors(llm).max() < golden.EXACT


@pytest.mark.parametrize("room", [1, 3])
def test_a_prompt_under_the_context_generates_until_it_is_full(short_context, room):
    completion = reply(short_context, random_tokens(CONTEXT - room))
    assert (len(completion.token_ids), completion.finish_reason) == (room, "length")


@pytest.mark.parametrize("length", [CONTEXT, CONTEXT + 1])
def test_a_prompt_that_leaves_no_room_is_refused(short_context, length):
    assert str(CONTEXT) in engines.refusal(reply, short_context, random_tokens(length))
    assert len(reply(short_context, [5]).token_ids) == 8


def test_prompts_may_together_fill_the_last_page(short_context):
    prompts = [random_tokens(60, seed) for seed in range(3)]
    together = short_context.generate(prompts, max_tokens=3, ignore_eos=True)
    alone = [reply(short_context, prompt, max_tokens=3) for prompt in prompts]
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]


def test_logits_may_fill_the_context(short_context):
    assert short_context.logits(random_tokens(CONTEXT)).shape == (CONTEXT, 96)
    assert str(CONTEXT) in engines.refusal(short_context.logits, random_tokens(CONTEXT + 1))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("weights", ["auto", "f32"])
@pytest.mark.parametrize("cache", ["f32", "bf16", "fp8", "q8"])
def test_a_nan_fails_its_request_and_spares_the_next(checkpoint, tmp_path, weights, cache):
    model, poisoned_token = checkpoints.build("deepseek-v3"), 7
    embeddings = model.tensors["model.embed_tokens.weight"].floats()
    embeddings[poisoned_token, 3] = np.nan
    model.tensors["model.embed_tokens.weight"] = encode(embeddings, "BF16")
    # With a single page, the next request gets the one that is full of NaN.
    options = {"weights": weights, "cache": cache, "max_context": 64}
    llm = engines.load(model.write(tmp_path), **options)

    assert "finite" in engines.refusal(reply, llm, [poisoned_token] + [5] * 60)

    sound = engines.load(checkpoint("deepseek-v3"), **options)
    assert np.array_equal(llm.logits([5, 6, 8]), sound.logits([5, 6, 8]))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("weights", ["auto", "f32", "bf16", "fp8", "q8", "q4"])
@pytest.mark.parametrize("name", ["deepseek-v3", "kimi-k2"])
@pytest.mark.parametrize(
    "module", ["self_attn.kv_b_proj", "mlp.shared_experts.up_proj", "mlp.gate"]
)
def test_no_format_turns_a_nan_weight_into_a_number(tmp_path_factory, module, name, weights):
    model, tensor = checkpoints.build(name), f"model.layers.1.{module}.weight"
    data = model.tensors[tensor].data
    data[3, 5] = np.iinfo(data.dtype).max  # All ones is NaN in both BF16 and E4M3.
    folder = model.write(tmp_path_factory.mktemp("m"))
    message = engines.refusal(lambda: reply(engines.load(folder, weights=weights), [5, 6, 7]))
    # A format with scales refuses it at load. The others carry it through to the logits.
    assert tensor in message or "finite" in message


def write_hollow_model(folder, vocab_size):
    """A sound checkpoint of zeros, which takes no room on disk however large it is."""
    model = checkpoints.build("llama-tied")
    model.config["vocab_size"] = vocab_size
    shapes = {name: tensor.data.shape for name, tensor in model.tensors.items()}
    shapes["model.embed_tokens.weight"] = (vocab_size, model.config["hidden_size"])
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [begin, end]}
    file = model.write(folder) / "model.safetensors"
    write_container(file, header, b"")
    os.truncate(file, file.stat().st_size + end)
    return folder


def test_model_too_big_for_memory(tmp_path_factory):
    folder = write_hollow_model(tmp_path_factory.mktemp("m"), vocab_size=2**21)  # 1.5 GiB in f32.
    arguments = ["generate", folder, "--token-ids", "5", "--max-tokens", "1", "--weights", "f32"]
    line = engines.refusal_under_limit(resource.RLIMIT_AS, 3 * 2**29, *arguments)
    assert "memory" in line
    assert any(smaller in line for smaller in ("bf16", "fp8", "q8", "q4"))
