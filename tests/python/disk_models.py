"""Models with about 100 MB of routed experts, which is enough to keep them on disk."""

import gc
import re

import numpy as np

import abyssal
import checkpoints
import engines
import gguf_files
from abyssal import _core
from abyssal._runtime.options import make_options
from tensors import Tensor

TOKENS = checkpoints.random_tokens(300)
OPTIONS = {"threads": 2, "max_context": 512, "prefill_chunk": 32, "max_sequences": 2}
_PROCESS_GROWTH = 40 << 20
_WIDE = {"hidden_size": 256, "moe_intermediate_size": 512, "n_group": 1, "topk_group": 1}


def _first_experts(name, experts, **changes):
    """Drawing the others would take too long. They are the first's rows in another order."""

    def is_later(tensor):
        return re.search(r"\.experts\.[1-9]", tensor)

    return checkpoints.build(name, is_later, **changes | _WIDE | {"n_routed_experts": experts})


def write_safetensors(folder, name, experts, edit=lambda model: None):
    model = _first_experts(name, experts)
    for tensor_name, first in list(model.tensors.items()):
        for expert in range(1, experts if ".experts.0." in tensor_name else 0):
            model.tensors[tensor_name.replace(".experts.0.", f".experts.{expert}.")] = Tensor(
                first.dtype,
                np.roll(first.data, expert, axis=0) if first.data.ndim > 1 else first.data,
            )
    edit(model)
    return model.write(folder)


def write_spoiled(folder, experts):
    """Only token 5 chooses the last expert of the first layer, which has a NaN."""

    def spoil(model):
        table = model.tensors["layers.0.ffn.gate.tid2eid"].data
        table[:] = [1, experts - 2]
        table[5] = [1, experts - 1]
        model.tensors[f"layers.0.ffn.experts.{experts - 1}.w1.scale"].data[0, 0] = 255

    return write_safetensors(folder, "deepseek-v4-fp4", experts, spoil)


def write_gguf(folder, name, experts, expert_types, **changes):
    """`expert_types(tensor)` gives those of the routed experts. All else is Q8_0."""
    model = gguf_files.Model(_first_experts(name, experts, **changes))
    model.quantize(lambda each: expert_types(each) if "_exps" in each else gguf_files.Type.Q8_0)
    for tensor_name, values in model.tensors.items():
        if "_exps" in tensor_name:
            model.tensors[tensor_name] = np.stack(
                [np.roll(values[0], expert, axis=0) for expert in range(experts)]
            )
    return model.write(folder / "model.gguf")


def q4_k_m(tensor):
    """Its layers' experts have two sizes."""
    return gguf_files.Type.Q6_K if "blk.1.ffn_down" in tensor else gguf_files.Type.Q4_K


def write_v32_gguf(folder, experts=160):
    return write_gguf(folder, "deepseek-v3.2", experts, q4_k_m, qk_nope_head_dim=64, v_head_dim=32)


def room_for_a_third(path, ranks=1, **options):
    """What `memory` must allow beyond the process as it is."""
    least = make_options(**OPTIONS | options | {"memory": "1MiB"})
    plan = _core.describe_for_ranks(path, least, ranks).memory
    return _PROCESS_GROWTH + plan.total + plan.disk_weights // 3


def with_a_third(path, **options):
    """The arguments of an `LLM` in this process that has about a third of the experts in RAM."""
    room = room_for_a_third(path, **options)
    gc.collect()  # Or earlier tests' garbage could go before the plan, and leave room for all.
    return OPTIONS | options | {"memory": engines.resident_bytes() + room}


def outputs_of(llm):
    completions = llm.generate([TOKENS, TOKENS[:7]], 8, ignore_eos=True, logprobs=96)
    return [llm.logits(TOKENS), *map(engines.logprob_table, completions)]


def run_from_disk(path, options):
    """In a process of its own, whose peak is then this model's."""
    options = with_a_third(path, **options)
    llm = abyssal.LLM(path, **options)
    outputs = outputs_of(llm)
    plan = llm._engine.info.memory
    spare = options["memory"] - engines.resident_bytes("VmHWM")
    return outputs, plan.expert_cache / plan.disk_weights, spare
