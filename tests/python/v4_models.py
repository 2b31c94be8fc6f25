"""Models with DeepSeek V4's prompt format."""

import json

import families
import texts
from abyssal import _core
from abyssal._chat.prompter import Prompter
from abyssal._models.loading import DEMO_FOLDER
from abyssal._runtime.options import make_options

APRIL = {"model_type": "deepseek_v4"}
JULY = APRIL | {"dspark_block_size": 5}
_TAGS = "<think></think>｜DSML｜<｜latest_reminder｜><｜action｜><｜title｜>"

# The weights are V3's, so only the choice of a prompt format may take them for V4's.
AS_V4 = f"""
from abyssal._text import built_in
read = built_in.read_json_object
built_in.read_json_object = lambda path: read(path) | {JULY}
"""


def write(folder, reply=()):
    """As `families.write`, for a process that has run `AS_V4`."""
    families.write(folder, _TAGS, reply=reply)
    texts.write_config(folder, {"bos_token": texts.BOS, "eos_token": texts.EOS})
    return folder


def text_side(folder):
    """It makes prompts, for which the weights don't matter."""
    return Prompter(folder, _core.describe(DEMO_FOLDER, make_options()))


def prompter(folder, config=JULY, **tokenizer_config):
    tokenizer = texts.write_tokenizer(folder, **{"chat_template": None} | tokenizer_config)
    tokenizer.add_tokens(families.TAG.findall(_TAGS))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return text_side(folder)


def spelled(prompter, tokens):
    return b"".join(prompter.tokenizer.token_bytes[token] for token in tokens).decode()
