import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import checkpoints
import engines
import texts
from abyssal import Error
from abyssal._text.detokenizer import Detokenizer
from abyssal._text.pieces import encode_in_pieces
from abyssal._text.tokenizer import load_tokenizer
from texts import BOS, BOS_ID, EOS, SAMPLES, USER

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module", params=["tokenizer.json", "tiktoken.model"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "tokenizer.json":
        texts.write_tokenizer(folder)
    else:
        texts.write_ranks(folder, ["th", "the", "  ", "深"])
    return load_tokenizer(folder)


def pieces_of(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("text", SAMPLES)
def test_text_survives_a_round_trip(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("character", ["a", " ", "!", "深", "\n", "7"])
def test_a_long_run_survives_a_round_trip(tokenizer, character):
    text = character * 2**17
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_ids_that_pad_the_vocabulary_have_no_text(tokenizer):
    assert tokenizer.decode([*tokenizer.encode("ok"), 100_000]) == "ok"


def test_a_character_is_held_until_it_is_whole(tokenizer):
    assert pieces_of(tokenizer, tokenizer.encode("é🚀")) == ["", "é", "", "", "", "🚀", ""]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(0, texts.VOCAB_SIZE)))
def test_pieces_join_to_the_text_of_any_tokens(tokenizer, tokens):
    assert "".join(pieces_of(tokenizer, tokens)) == tokenizer.decode(tokens)


def test_invalid_bytes_are_never_held(tokenizer):
    id_of = {spelled: token for token, spelled in enumerate(tokenizer.token_bytes)}
    data = b"\xff" * 100 + "深".encode() * 30 + b"\xe6" * 50 + "👩".encode()
    pieces = pieces_of(tokenizer, [id_of[bytes([byte])] for byte in data])
    assert pieces[:100] == ["\N{REPLACEMENT CHARACTER}"] * 100
    assert "".join(pieces) == data.decode(errors="replace")


LLAMA_DECODER = [
    decoders.Replace("▁", " "),
    decoders.ByteFallback(),
    decoders.Fuse(),
    decoders.Strip(" ", left=1),
]


@pytest.mark.parametrize(
    ("decoder", "tokens", "pieces"),
    [
        (decoders.Metaspace(), [2, 0, 1, 2, 0], ["", "a", " b", "", " a"]),
        (decoders.Sequence(LLAMA_DECODER), [5, 0, 3, 4, 1], ["", " a", "", "é", " b"]),
        (None, [0, 1], ["▁a", " ▁b"]),
    ],
)
def test_pieces_keep_the_spaces_of_other_decoders(tmp_path, decoder, tokens, pieces):
    vocabulary = {"▁a": 0, "▁b": 1, "<s>": 2, "<0xC3>": 3, "<0xA9>": 4, "▁": 5}
    rules = Tokenizer(models.BPE(vocabulary, []))
    if decoder is not None:
        rules.decoder = decoder
    rules.add_special_tokens(["<s>"])
    rules.save(str(tmp_path / "tokenizer.json"))
    assert pieces_of(load_tokenizer(tmp_path), tokens) == [*pieces, ""]
    assert "".join(pieces) == rules.decode(tokens)


def test_ids_follow_tokenizer_json_and_not_the_declared_class(tmp_path):
    rules = texts.write_tokenizer(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    for text in SAMPLES:
        assert tokenizer.encode_prompt(text) == rules.encode(text).ids
    assert tokenizer.bos == BOS_ID


@pytest.mark.parametrize("text", ["hello", f"{BOS}hello"])
@pytest.mark.parametrize(("in_rules", "in_config"), [(True, False), (False, True), (True, True)])
def test_a_prompt_has_one_bos(tmp_path, text, in_rules, in_config):
    texts.write_tokenizer(tmp_path, adds_bos=in_rules, add_bos_token=in_config)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_prompt(text) == [BOS_ID, *tokenizer.encode("hello")]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_file_past_the_limit_is_not_read(tmp_path, name):
    texts.write_tokenizer(tmp_path)
    with (tmp_path / name).open("r+b") as file:
        file.truncate(65 << 20)
    with pytest.raises(Error, match=f"{name} is larger than the limit of 64 MiB"):
        load_tokenizer(tmp_path)


def test_a_long_text_has_the_same_tokens_in_pieces(tokenizer):
    text = " ".join(SAMPLES) * 400
    pieces = list(encode_in_pieces(tokenizer, text))
    assert len(pieces) > 2
    assert [token for piece in pieces for token in piece] == tokenizer.encode(text)


def test_only_special_tokens_are_left_out_of_text(tmp_path):
    texts.write_tokenizer(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode(f"{BOS}{USER}hi{EOS}")) == f"{USER}hi"


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    rules = texts.write_tokenizer(tmp_path)
    expected = rules.encode("abcdefgh").ids
    rules.enable_truncation(4)
    rules.enable_padding(length=32)
    rules.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode_prompt("abcdefgh") == expected


def test_tokens_that_only_the_config_has_are_added(tmp_path):
    size = texts.write_tokenizer(tmp_path).get_vocab_size()
    added = {str(size): {"content": "<think>", "special": False}}
    texts.write_tokenizer(tmp_path, added_tokens_decoder=added, eos_token="<end>")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("<think><end>") == [size, size + 1]
    assert tokenizer.decode([size, size + 1]) == "<think>"


def test_the_older_special_tokens_map_is_read(tmp_path):
    rules = texts.write_tokenizer(tmp_path)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<end>"}))
    assert load_tokenizer(tmp_path).encode("<end>") == [rules.get_vocab_size()]


@pytest.mark.parametrize(
    "pieces",
    [
        ["hello", "世界", "World", "!\n"],
        ["camel", "Case", " HTTPServer", " ISN'T", " it's"],
        ["123", "456", "7", " ...", "  ", " end", " \n\n", "\t"],
        ["ひらがな", "漢字", "カナ"],
    ],
)
def test_kimi_splits_text_by_its_published_pattern(tmp_path, pieces):
    # Every substring has a rank, so that each piece is one token wherever it is cut.
    text = "".join(pieces)
    ends = range(len(text) + 1)
    tokens = texts.write_ranks(tmp_path, [text[i:j] for j in ends for i in range(j)])
    assert [tokens[id_].decode() for id_ in load_tokenizer(tmp_path).encode(text)] == pieces


def test_kimi_cuts_a_run_where_its_published_tokenizer_does(tmp_path):
    tokens = texts.write_ranks(tmp_path, ["ab"])
    tokenizer = load_tokenizer(tmp_path)
    assert tokens.index(b"ab") in tokenizer.encode("x " + "a" * 24_999 + "b")
    assert tokens.index(b"ab") not in tokenizer.encode("x " + "a" * 25_000 + "b")


def test_kimi_takes_special_ids_from_its_published_config(tmp_path, published_data):
    texts.write_ranks(tmp_path, count=163584)
    config = published_data / "tokenizer" / "kimi-k2.tokenizer_config.json"
    shutil.copy(config, tmp_path / "tokenizer_config.json")
    tokenizer = load_tokenizer(tmp_path)
    tokens = tokenizer.encode_prompt("<|im_user|>a<|tool_call_begin|><|reserved_token_163589|>")
    assert tokens == [163587, ord("a"), 163597, 163589]
    assert tokenizer.decode(tokens[:3]) == "a<|tool_call_begin|>"
    model = checkpoints.build("llama", vocab_size=163840, hidden_size=24, eos_token_id=None)
    assert engines.bare(model.write(tmp_path)).info.stop_token_ids == [163585]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "{}", "not a tokenizer"),
        ("tokenizer.json", '{"model": ', "not a tokenizer"),
        ("tokenizer.json", LFS_POINTER, "Git LFS"),
        ("tokenizer_config.json", "[]", "JSON object"),
        ("tokenizer_config.json", "[" * 50_000, "not valid JSON"),
        ("tokenizer_config.json", '{"eos_token": 7}', "eos_token"),
        ("tokenizer_config.json", '{"eos_token": "\\ud800"}', "eos_token"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": "a"}}', "added_tokens_decoder"),
        ("tokenizer_config.json", '{"additional_special_tokens": 1}', "additional_special_tokens"),
        ("tiktoken.model", LFS_POINTER, "Git LFS"),
        ("tiktoken.model", "YQ== 0 1", "base64"),
        ("tiktoken.model", "YQ== 0\nYg== 0", "repeats"),
        ("tiktoken.model", "YQ== 0", "every single byte"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_named(tmp_path, name, content, cause):
    if name != "tiktoken.model":
        texts.write_tokenizer(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(Error, match=f"{name}.*{cause}"):
        load_tokenizer(tmp_path)
