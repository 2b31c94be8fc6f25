"""The keys and tensors in GGUF of models with MLA. Their first layer is dense.

A mix is Q4_K_M as llama-quantize gives it, or one type with a Q6_K head.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import gguf

from block_types import TYPES
from weights import FAINT, Weight, mlp
from workload import VOCAB

LATENT = 512
ROPE = 64


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    heads: int
    query_rank: int
    dense_width: int
    expert_width: int
    experts: int
    experts_per_token: int
    shared_experts: int = 1
    content: int = 128
    value: int = 128
    drafts: bool = False  # Whether its last layer is a draft layer.

    def describe(self, writer: gguf.GGUFWriter, layers: int, mix: str) -> None:
        writer.add_context_length(163840)
        writer.add_embedding_length(self.hidden)
        writer.add_layer_norm_rms_eps(1e-6)

        # These files describe the absorbed form: one key and value head, as wide as the cache.
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(1)
        writer.add_q_lora_rank(self.query_rank)
        writer.add_kv_lora_rank(LATENT)
        writer.add_key_length(LATENT + ROPE)
        writer.add_value_length(LATENT)
        writer.add_key_length_mla(self.content + ROPE)
        writer.add_value_length_mla(self.value)

        writer.add_rope_dimension_count(ROPE)
        writer.add_rope_freq_base(10000)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(40)
        writer.add_rope_scaling_orig_ctx_len(4096)
        writer.add_rope_scaling_yarn_log_mul(0.1 * 0.707)

        if self.drafts:
            writer.add_nextn_predict_layers(1)
        writer.add_leading_dense_block_count(1)
        writer.add_feed_forward_length(_widened(self.dense_width, mix))
        writer.add_expert_feed_forward_length(_widened(self.expert_width, mix))
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.experts_per_token)
        writer.add_expert_shared_count(self.shared_experts)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
        writer.add_expert_weights_scale(1.0)
        writer.add_expert_weights_norm(False)

    def weights(self, layers: int, mix: str) -> list[Weight]:
        table = (self.vocab, self.hidden)
        listed = [Weight("token_embd.weight", table, gain=math.sqrt(self.hidden))]
        for layer in range(layers):
            join = self._join() if self.drafts and layer == layers - 1 else ()
            for weight in [*self._attention(), *self._mlp(layer == 0, mix), *join]:
                listed.append(weight._replace(name=f"blk.{layer}.{weight.name}"))
        listed.append(Weight("output_norm.weight", (self.hidden,), "f32"))
        listed.append(Weight("output.weight", table, "q6_k"))
        return [each._replace(type=each.type or _type_of(each, layers, mix)) for each in listed]

    def _attention(self) -> Iterator[Weight]:
        queries = self.heads * (self.content + ROPE)
        yield Weight("attn_norm.weight", (self.hidden,), "f32")
        if self.query_rank:
            yield Weight("attn_q_a.weight", (self.query_rank, self.hidden))
            yield Weight("attn_q_a_norm.weight", (self.query_rank,), "f32")
            yield Weight("attn_q_b.weight", (queries, self.query_rank))
        else:
            yield Weight("attn_q.weight", (queries, self.hidden))
        yield Weight("attn_kv_a_mqa.weight", (LATENT + ROPE, self.hidden))
        yield Weight("attn_kv_a_norm.weight", (LATENT,), "f32")
        yield Weight("attn_k_b.weight", (self.heads, LATENT, self.content))
        yield Weight("attn_v_b.weight", (self.heads, self.value, LATENT))
        yield Weight("attn_output.weight", (self.hidden, self.heads * self.value), gain=FAINT)

    def _join(self) -> Iterator[Weight]:
        for norm in ("enorm", "hnorm", "shared_head_norm"):
            yield Weight(f"nextn.{norm}.weight", (self.hidden,), "f32")
        yield Weight("nextn.eh_proj.weight", (self.hidden, 2 * self.hidden))

    def _mlp(self, dense: bool, mix: str) -> Iterator[Weight]:
        yield Weight("ffn_norm.weight", (self.hidden,), "f32")
        if dense:
            yield from mlp("", self.hidden, _widened(self.dense_width, mix))
            return
        yield Weight("ffn_gate_inp.weight", (self.experts, self.hidden), "f32")
        width = _widened(self.expert_width, mix)
        yield from mlp("_exps", self.hidden, width, self.experts)
        yield from mlp("_shexp", self.hidden, self.shared_experts * width)


SHAPES = {
    "deepseek-v2-lite": Shape(VOCAB, 2048, 16, 0, 10944, 1408, 64, 6, shared_experts=2),
    "deepseek-v3": Shape(129280, 7168, 128, 1536, 18432, 2048, 256, 8),
    "glm-4.7-flash": Shape(154880, 2048, 20, 768, 10240, 1536, 64, 4, content=192, value=256),
}


def _widened(width: int, mix: str) -> int:
    """To whole blocks, so that the type serves the down projections too."""
    columns = TYPES[mix].columns if mix in TYPES else 1
    return math.ceil(width / columns) * columns


def _type_of(weight: Weight, layers: int, mix: str) -> str:
    if mix in TYPES:
        return mix if weight.dims[-1] % TYPES[mix].columns == 0 else "iq4_nl"
    more_bits = False
    if ".ffn_down" in weight.name:
        layer, eighth = int(weight.name.split(".")[1]), layers // 8
        more_bits = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    if weight.dims[-1] % 256 != 0:
        return "q8_0" if more_bits else "q5_0"
    return "q6_k" if more_bits else "q4_k"
