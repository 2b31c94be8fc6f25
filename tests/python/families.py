"""Small models with each family's chat template."""

import json
import re

import numpy as np
from tokenizers import AddedToken

import checkpoints
import engines
import texts
from tensors import encode
from v4_tensors import is_v4

VOCAB_SIZE = 320
R1_CALL = "function<｜tool▁sep｜>get_weather\n```json\n"
V31_CALL = "begin｜>get_weather<｜tool▁sep｜>"
KIMI_CALL = "functions.get_weather:0<|tool_call_argument_begin|>"
GLM_CALL = "<tool_call>get_weather<arg_key>"
# How each template's family begins a call.
TEMPLATES = {
    "llamacpp-deepseek-ai-DeepSeek-R1-Distill-Llama-8B.jinja": R1_CALL,
    "vllm-tools-deepseek-r1.jinja": R1_CALL,
    "vllm-tools-deepseek-v3.jinja": R1_CALL,
    "deepseek-v3.1.tokenizer_config.json": V31_CALL,
    "llamacpp-deepseek-ai-DeepSeek-V3.1.jinja": V31_CALL,
    "tools-deepseek-v3.1.jinja": V31_CALL,
    "llamacpp-deepseek-ai-DeepSeek-V3.2.jinja": '<｜DSML｜invoke name="get_weather">',
    "llamacpp-Kimi-K2-Instruct.jinja": KIMI_CALL,
    "llamacpp-Kimi-K2-Thinking.jinja": KIMI_CALL,
    "llamacpp-moonshotai-Kimi-K2.jinja": KIMI_CALL,
    "llamacpp-GLM-4.7-Flash.jinja": GLM_CALL,
    "llamacpp-GLM-5.2.jinja": GLM_CALL,
    "qwen": '<tool_call>\n{"name": "get_weather"',
}
TAG = re.compile(r"<\|\w+\|>|<｜[\w▁]+｜>|</?(?:think|tool_call|arg_key|arg_value)>|｜DSML｜")

# ChatML, with Qwen's calls and its rule for reasoning.
QWEN_TEMPLATE = """
{%- set last = namespace(question=-1) -%}
{%- for m in messages -%}
  {%- if m.role == 'user' %}{% set last.question = loop.index %}{% endif -%}
{%- endfor -%}
{%- if tools %}<|im_start|>system <tools>{{ tools | tojson }}</tools><|im_end|>{% endif -%}
{%- for m in messages -%}
  <|im_start|>{{ 'user\\n<tool_response>' if m.role == 'tool' else m.role + '\\n' }}
  {%- if m.reasoning_content and loop.index > last.question -%}
    <think>{{ m.reasoning_content }}</think>
  {%- endif -%}
  {{ m.content }}
  {%- for call in m.tool_calls -%}
    <tool_call>{{ '\\n' + call.function | tojson + '\\n' }}</tool_call>
  {%- endfor -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
  <|im_start|>assistant{{ '\\n<think></think>' if enable_thinking is false else '\\n' }}
{%- endif -%}
"""


def write(folder, template, special=False, reply=(), name="deepseek-v3", **config):
    """A model whose tokenizer has the template's tags.

    It is random, unless it has a `reply`: tokens that all differ, which it writes after any prompt.
    After a prompt that ends in one of them, it goes on from there.
    """
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096}
    model = checkpoints.build(name, **sizes | config)
    tokenizer = texts.write_tokenizer(folder, adds_bos=False, chat_template=template)
    tags = sorted(set(TAG.findall(template)) - {texts.BOS, texts.EOS})
    tokenizer.add_tokens([AddedToken(tag, normalized=False, special=special) for tag in tags])
    words = [each for each in reply if each not in (*tags, texts.EOS)]
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in words])
    if reply:
        _script(model, [*map(tokenizer.token_to_id, reply), texts.EOS_ID])
    model.write(folder)
    tokenizer.save(str(folder / "tokenizer.json"))  # Over V4.1's own.
    return folder


def _script(model, tokens):
    """Its layers add nothing, so each token alone decides the next."""
    hidden = model.config["hidden_size"]
    states = np.zeros(VOCAB_SIZE, int)
    states[tokens[:-1]] = range(1, len(tokens))
    head = np.zeros((VOCAB_SIZE, hidden), np.float32)
    head[tokens, range(len(tokens))] = 10
    usual = ("model.embed_tokens", "model.norm", "lm_head")
    embedding, norm, output = ("embed", "norm", "head") if is_v4(model.config) else usual
    values = {
        f"{embedding}.weight": np.eye(hidden, dtype=np.float32)[states],
        f"{norm}.weight": np.ones(hidden, np.float32),
        f"{output}.weight": head,
    }
    for name, tensor in model.tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "wo_b.weight", "w2.weight")):
            values[name] = np.zeros_like(tensor.floats())
    model.tensors |= {name: encode(each, "F32") for name, each in values.items()}


def load(folder, template, special=False, reply=()):
    return engines.load(write(folder, template, special, reply), max_context=4096)


def published(data, name):
    if name == "qwen":
        return QWEN_TEMPLATE
    if name.endswith(".json"):
        return json.loads((data / "tokenizer" / name).read_text())["chat_template"]
    return (data / "templates" / name).read_text()


def prompt_of(llm, messages, **keywords):
    return llm.detokenize(llm.apply_chat_template(messages, **keywords))
