"""The script that made the demonstration model still would."""

import functools
import json

import pytest
import safetensors.torch
import torch

import engines
import export
import golden
import train
from abyssal._models.loading import DEMO_FOLDER
from batches import draw_batch
from network import INDEX_TOPK, Network, Pass
from vocabulary import build_tokenizer

cached_tokenizer = functools.cache(build_tokenizer)


def test_the_tokenizer_and_config_are_those_of_the_bundled_model():
    tokenizer = cached_tokenizer()
    assert tokenizer.to_str() == (DEMO_FOLDER / "tokenizer.json").read_text(encoding="utf-8")
    config = json.loads((DEMO_FOLDER / "config.json").read_bytes())
    assert export.make_config(tokenizer.get_vocab_size()) == config


@torch.no_grad()
def test_spreading_the_heads_changes_no_logit(tmp_path):
    vocab_size = cached_tokenizer().get_vocab_size()
    network = Network(vocab_size).eval()
    batch = draw_batch(cached_tokenizer(), seed=1, size=1, filler=30, jumps=0)
    step = Pass(batch, trains_indexer=False, sparse=False)
    state = network(step)
    drafted = network.lm_head(network.draft(batch.following, state, step))

    (tmp_path / "config.json").write_text(json.dumps(export.make_config(vocab_size)))
    tensors = export.full_tensors(network.state_dict())
    stored = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(stored, tmp_path / "model.safetensors")
    llm, tokens = engines.exact(tmp_path), batch.tokens[:INDEX_TOPK].tolist()
    expected = network.lm_head(state[:INDEX_TOPK]).numpy()
    assert golden.relative_errors(llm.logits(tokens), expected).max() < golden.EXACT
    expected = drafted[INDEX_TOPK - 2].numpy()
    assert golden.relative_errors(llm.draft_logits(tokens)[0], expected) < golden.EXACT


def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    small = {"STEPS": 4, "INDEXER_FROM": 1, "SPARSE_FROM": 1, "DECAY_FROM": 1, "SAVE_EVERY": 2}
    for name, value in (small | {"TOKENS_PER_STEP": 150}).items():
        monkeypatch.setattr(train, name, value)
    monkeypatch.setattr(train, "build_tokenizer", cached_tokenizer)
    train.train(tmp_path / "unbroken.pt")

    def interrupt_the_last(tokenizer, seed, *arguments, **keywords):
        if seed == 4:
            raise KeyboardInterrupt
        return draw_batch(tokenizer, seed, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(train, "draw_batch", interrupt_the_last)
        with pytest.raises(KeyboardInterrupt):
            train.train(tmp_path / "resumed.pt")
    assert torch.load(tmp_path / "resumed.pt")["steps"] == 2
    train.train(tmp_path / "resumed.pt")

    unbroken, resumed = (torch.load(tmp_path / f"{name}.pt") for name in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed["network"], unbroken["network"])
