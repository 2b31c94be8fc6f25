"""Models with DeepSeek V4's prompt format, or V4.1's."""

import json

import families
import texts
from abyssal import _core
from abyssal._chat.prompter import Prompter
from abyssal._models.loading import DEMO_FOLDER
from abyssal._runtime.options import make_options
from variants import DSPARK

APRIL = {"model_type": "deepseek_v4"}
JULY = APRIL | DSPARK | {"dspark_target_layer_ids": [1]}
V41 = {"model_type": "deepseek_v41"}
_TAGS = "<think></think>｜DSML｜<｜latest_reminder｜><｜action｜><｜title｜>"


def write(folder, reply=(), **config):
    """As `families.write`, but a V4 of the 0731 release."""
    families.write(folder, _TAGS, reply=reply, name="deepseek-v4", **JULY | config)
    texts.write_config(folder, {"bos_token": texts.BOS, "eos_token": texts.EOS})
    return folder


def write_v41(folder, **config):
    """Without Engram, whose classes would have to fit the tokenizer."""
    layers = {"num_hidden_layers": 3, "engram_layer_ids": [], "candidate_source_layer_id": -1}
    families.write(folder, _TAGS + texts.SYSTEM, name="deepseek-v4.1", **layers | config)
    texts.write_config(folder, {"bos_token": texts.BOS, "eos_token": texts.EOS})
    return folder


def text_side(folder):
    """It makes prompts, for which the weights don't matter."""
    return Prompter(folder, _core.describe(DEMO_FOLDER, make_options()))


def prompter(folder, config=JULY, **tokenizer_config):
    tokenizer = texts.write_tokenizer(folder, **{"chat_template": None} | tokenizer_config)
    tokenizer.add_tokens([*families.TAG.findall(_TAGS), texts.SYSTEM])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return text_side(folder)


def spelled(prompter, tokens):
    return b"".join(prompter.tokenizer.token_bytes[token] for token in tokens).decode()
