"""The vocabulary and the chat template of a GGUF file."""

import pytest

import abyssal
import engines
import gguf_files
import texts
from abyssal import _core
from abyssal._models.gguf import GgufFolder
from abyssal._runtime.options import make_options
from abyssal._text.tokenizer import load_tokenizer
from commands import json_of, output_of

SIZES = {"vocab_size": texts.VOCAB_SIZE, "max_position_embeddings": 1024}
SPLITTINGS = (
    "deepseek-llm",
    "deepseek-coder",
    "deepseek-v3",
    "kimi-k2",
    "glm4",
    "youtu",
    "joyai-llm",
    "llama-bpe",
    "qwen2",
    "smollm",
)


def write(folder, **vocabulary):
    model = gguf_files.build("deepseek-v3", **SIZES).add_vocabulary(**vocabulary)
    return model.write(folder / "model.gguf")


def test_the_published_vectors(published_data):
    paths = list((published_data / "tokenizer").glob("*.gguf"))
    assert paths
    for path in paths:
        folder = GgufFolder(path)
        folder.files = _core.gguf_tokenizer_files(path)  # It has no weights, and so no config.
        tokenizer = load_tokenizer(folder)
        samples = (
            path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
        )
        lines = path.with_suffix(".gguf.out").read_text().splitlines()
        for sample, line in zip(samples[:-1], lines, strict=True):
            assert tokenizer.encode(sample) == list(map(int, line.split())), sample
            assert tokenizer.decode(tokenizer.encode(sample)) == sample


def test_text_goes_as_with_the_published_files(folder, tmp_path):
    path = write(tmp_path)
    output_of("convert", path, tmp_path / "converted")
    conversation = [texts.user("the thing"), texts.assistant("in"), texts.user("café?")]

    def results(model):
        llm = engines.exact(model)
        [completion] = llm.generate(["the thin"], max_tokens=12)
        ids = [llm.tokenize(sample) for sample in texts.SAMPLES]
        return ids, llm.apply_chat_template(conversation), completion.token_ids, completion.text

    assert results(path) == results(tmp_path / "converted") == results(folder)


@pytest.mark.parametrize("name", SPLITTINGS)
def test_every_splitting_loses_no_text(tmp_path, name):
    tokenizer = load_tokenizer(GgufFolder(write(tmp_path, tokenizer_pre=name)))
    for sample in texts.SAMPLES:
        composed = sample.replace("e\u0301", "é") if name == "qwen2" else sample
        assert tokenizer.decode(tokenizer.encode(sample)) == composed
    assert len(tokenizer.encode("the thin")) == 2


def test_sentencepiece_joins_by_score(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    path = write(
        tmp_path,
        tokenizer_model="llama",
        token_list=tokens,
        token_types=[3, 3, *[6] * 256, *[1] * len(pieces)],
        token_scores=[0.0] * 258 + list(map(float, pieces.values())),
    )
    tokenizer = load_tokenizer(GgufFolder(path))
    ids = tokenizer.encode_prompt("abc é")
    assert [tokens[each] for each in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "abc é"


def test_a_template_without_bos_still_gets_one(folder, tmp_path):
    path = write(tmp_path, chat_template=texts.TEMPLATE.replace("{{ bos_token }}", ""))
    ours, published = (
        abyssal.LLM(each).apply_chat_template([texts.user("a")]) for each in (path, folder)
    )
    assert ours == published


def test_padding_spells_nothing(tmp_path):
    tokens = {"token_list": ["a", "b", "ab", "[PAD3]"], "token_merges": ["a b"]}
    path = write(tmp_path, token_types=[1, 1, 1, 5], **tokens)
    assert load_tokenizer(GgufFolder(path)).decode([2, 3]) == "ab"


def test_stop_tokens_and_sampling_come_from_the_file(tmp_path):
    path = write(
        tmp_path, eot_token_id=7, sampling_temp=0.6, sampling_top_k=20, sampling_penalty_repeat=0.0
    )
    report = json_of("info", path)
    assert report["stop_token_ids"] == [texts.EOS_ID, 7]
    assert report["default_sampling"].items() >= {"temperature": 0.6, "top_k": 20}.items()


def test_every_end_of_a_turn_stops(tmp_path):
    tokens = ["[BOS]", "[EOS]", "[EOT]", "<|user|>", "<|im_end|>", "a", "b", "ab"]
    model = gguf_files.build("deepseek-v3", **SIZES).add_vocabulary(
        token_list=tokens, token_types=[3, 3, 3, 4, 1, 1, 1, 1], token_merges=["a b"]
    )
    path = model.set({"tokenizer.ggml.eos_token_ids": [1, 9]}).write(tmp_path / "model.gguf")
    assert _core.describe(path, make_options()).stop_token_ids == [1, 2, 3, 9]


def test_tags_of_reasoning_and_calls_are_text_though_marked_as_control(tmp_path):
    tags = ["</think>", "<|tool_call_begin|>", "<｜tool▁sep｜>", "<arg_key>", "｜DSML｜"]
    tokens = [texts.BOS, texts.EOS, "a", "b", "ab", "<|im_middle|>", *tags]
    kinds = [3, 3, 1, 1, 1, 3, *[3] * len(tags)]
    path = write(tmp_path, token_list=tokens, token_types=kinds, token_merges=["a b"])
    assert engines.load(path).detokenize(range(len(tokens))) == "abab" + "".join(tags)
    printed = output_of(
        "generate", path, "-p", "ab", "--logit-bias", "6=100", "-n", 2, "--ignore-eos"
    )
    assert printed == "</think></think>\n"


def test_so_they_are_where_a_tokenizer_json_has_them_as_special(tmp_path):
    tokenizer = texts.write_tokenizer(texts.write_model(tmp_path))
    tokenizer.add_special_tokens(["</think>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    bias = {tokenizer.token_to_id("</think>"): 100}
    [completion] = engines.load(tmp_path).generate([[5]], max_tokens=2, logit_bias=bias)
    assert completion.text == "</think></think>"


@pytest.mark.parametrize(
    ("name", "ids"), [("kimi-k2", [6]), ("glm4", [6]), ("deepseek-v3", [5, 4])]
)
def test_a_word_that_no_merge_reaches(tmp_path, name, ids):
    tokens = [texts.BOS, texts.EOS, "a", "b", "c", "ab", "abc"]
    vocabulary = {"token_list": tokens, "token_types": [3, 3], "token_merges": ["a b"]}
    path = write(tmp_path, tokenizer_pre=name, **vocabulary)
    assert load_tokenizer(GgufFolder(path)).encode("abc") == ids


def test_a_vocabulary_without_merges_is_refused(tmp_path):
    model = gguf_files.build("deepseek-v3", **SIZES).add_vocabulary()
    path = model.set({"tokenizer.ggml.merges": None}).write(tmp_path / "model.gguf")
    assert "'tokenizer.ggml.merges' is missing" in engines.refusal(engines.load(path).tokenize, "a")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokenizer_pre": "tekken"}, "tekken"),
        ({"tokenizer_pre": "default"}, "newer llama.cpp"),
        (
            {
                "tokenizer_model": "llama",
                "token_types": [1],
                "token_list": [c * n for c in "abcd" for n in range(1, 257)],
            },
            "too many merges",
        ),
        ({"tokenizer_model": "t5"}, "t5"),
        ({"token_merges": ["no such"]}, "not a tokenizer"),
    ],
)
def test_a_vocabulary_that_cannot_be_read_still_leaves_token_ids(tmp_path, change, cause):
    llm = abyssal.LLM(write(tmp_path, **change))
    assert llm.logits([5, 6]).shape == (2, texts.VOCAB_SIZE)
    assert cause in engines.refusal(llm.generate, ["hello"])
