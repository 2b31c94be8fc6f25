"""Tiny models, each with the config keys and the storage of a published one.

After a change here, run the scripts in tests/golden.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    config: dict
    dtype: str = "BF16"  # Of the tensors that are not quantised.
    shards: int = 1  # More than one comes with an index.
    multimodal: bool = False  # Wrapped as Kimi K2.5 is, or with V4.1's tensors for images.
    gains: dict = field(default_factory=dict)  # Enlarges weights, by the last part of their names.
    tokens: int = 80  # In the golden sequence. A cache page holds 64.
    seed: int = 0  # Chosen so that no routing decision in the golden sequence is close.


def yarn(factor, **keys):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096, **keys}


def block_fp8(rows=128, columns=128, **keys):
    return {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [rows, columns],
        **keys,
    }


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def heads(count):
    return {"num_attention_heads": count, "num_key_value_heads": count}


INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "input_activations": None,
            "output_activations": None,
            "weights": {
                "type": "int",
                "num_bits": 4,
                "strategy": "group",
                "group_size": 32,
                "symmetric": True,
                "dynamic": False,
                "actorder": None,
            },
        }
    },
    "ignore": [
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
}

COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "max_position_embeddings": 163840,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "torch_dtype": "bfloat16",
}

MLA = COMMON | {
    **heads(4),
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}

REAL_HEAD = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}

MOE = MLA | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
}

GROUPED = {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}

V2_LITE = MOE | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "rope_scaling": yarn(40, beta_fast=32, beta_slow=1, mscale=0.707, mscale_all_dim=0.707),
}

V2 = V2_LITE | {
    **GROUPED,
    "q_lora_rank": 32,
    "topk_method": "group_limited_greedy",
    "routed_scaling_factor": 16.0,
}

V3 = MOE | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    **GROUPED,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "rope_scaling": yarn(40, beta_fast=32, beta_slow=1, mscale=1.0, mscale_all_dim=1.0),
}

MOONLIGHT = without(V3, "rope_scaling") | {
    "q_lora_rank": None,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.446,
    "num_nextn_predict_layers": 0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "max_position_embeddings": 8192,
}

KIMI = V3 | {
    "model_type": "kimi_k2",
    "n_routed_experts": 12,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "num_nextn_predict_layers": 0,
    "rope_theta": 50000.0,
    "max_position_embeddings": 131072,
    "rope_scaling": yarn(32.0, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
}

# No scoring_func, as published. The router is a sigmoid all the same.
GLM = without(MOE, "rope_theta", "torch_dtype", "moe_layer_freq") | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    **heads(20),
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
    "eos_token_id": [1, 2, 3],
    "dtype": "bfloat16",
}

# Far fewer tokens are kept than there are. With few heads, scores would tie at zero.
INDEXER = {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 8}

V32 = V3 | INDEXER | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}

V4 = without(COMMON, "intermediate_size") | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 2,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 4,
    "o_lora_rank": 16,
    "sliding_window": 128,
    **INDEXER,
    "index_topk": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "moe_intermediate_size": 32,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "max_position_embeddings": 1048576,
    "compress_rope_theta": 160000.0,
    "rope_scaling": yarn(16, beta_fast=32, beta_slow=1, original_max_position_embeddings=65536),
}

# Records are enlarged, since queries are normalised. A tenth of an expert's values pass the clamp.
# The sequence holds two entries at 128:1, and runs into a second page.
V4_TRAITS = {"gains": {"kv_norm": 2.0, "w1": 6.0, "w3": 6.0, "w2": 0.04}, "tokens": 300}

# No constant has its usual value.
AWKWARD_V4 = {
    "vocab_size": 99,
    "hidden_size": 37,
    "num_attention_heads": 6,
    "head_dim": 20,
    "qk_rope_head_dim": 10,
    "q_lora_rank": 27,
    "o_groups": 3,
    "o_lora_rank": 13,
    "sliding_window": 45,
    "index_n_heads": 23,
    "index_head_dim": 18,
    "index_topk": 11,
    "n_routed_experts": 7,
    "moe_intermediate_size": 21,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 7.0,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 3,
    "hc_eps": 0.01,
    "rms_norm_eps": 1e-3,
    "rope_theta": 5000,
    "compress_rope_theta": 40000.0,
    "rope_scaling": yarn(8, beta_fast=16, beta_slow=2, original_max_position_embeddings=512),
    "max_position_embeddings": 4096,
}

# Flat here, and nested when written. Layers 3, 6 and 8 reuse a selection, and 7 and 9 only select.
V41 = without(V4, "num_hash_layers", "torch_dtype") | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "pad_token_id": 2,
    "num_hidden_layers": 10,
    "compress_ratios": [0, 0, 2, 2, 2, 1, 1, 1, 1, 1],
    "kv_source_layer_ids": [2, 4, 5],
    "index_source_layer_ids": [2, 4, 5, 7, 9],
    "candidate_source_layer_id": 5,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 8,
    "engram_layer_ids": [1, 4],
    "engram_num_embeddings": [2586, 5668],  # The sums of each layer's primes.
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 53,
    "engram_n_heads": 8,
    "engram_head_dim": 8,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 70,
    "num_nextn_predict_layers": 0,
    "rms_norm_eps": 1e-20,
    "rope_scaling": without(V4["rope_scaling"], "type") | {"rope_type": "yarn"},
}

# Nothing normalises a head's query. Entries are as large as records, and Engram's rows as streams.
V41_TRAITS = V4_TRAITS | {"gains": V4_TRAITS["gains"] | {"q_norm": 1.0, "norm": 2.0, "embed": 4.0}}

DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 93, "dspark_markov_rank": 16}

V41_DSPARK = (
    V41
    | DSPARK
    | {
        "num_hidden_layers": 6,
        "compress_ratios": [0, 2, 2, 2, 1, 1, 0, 0, 0],
        "kv_source_layer_ids": [1, 3, 4],
        "index_source_layer_ids": [1, 3, 4, 5],
        "candidate_source_layer_id": 4,
        "engram_layer_ids": [1, 2],
        "num_nextn_predict_layers": 3,
        "dspark_target_layer_ids": [3, 4, 5],
        "dspark_n_routed_experts": 6,
        "dspark_num_experts_per_tok": 2,
    }
)

GLM5 = GLM | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    **INDEXER,
    **heads(4),
    "indexer_rope_interleave": True,
}

YOUTU = MLA | {
    "architectures": ["YoutuForCausalLM"],
    "model_type": "youtu",
    "tie_word_embeddings": True,
    "rope_theta": 1600000,
    "rope_interleave": True,
}

GQA = COMMON | {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 2}

LLAMA = GQA | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "mlp_bias": False,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        # Short, so that the scaled frequencies turn far enough to matter in 80 tokens.
        "original_max_position_embeddings": 256,
    },
}

# The biases of Q, K and V have no key. The window is set but switched off, as published.
QWEN2 = without(GQA, "attention_bias") | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "use_sliding_window": False,
    "sliding_window": 16,
    "max_window_layers": 1,
}

QWEN3 = GQA | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "head_dim": 128,
    "rope_theta": 1000000,
    "max_position_embeddings": 16384,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096},
}

# Every matrix spans several 128 x 128 blocks one way or both, and ends inside one.
RAGGED_BLOCKS = {
    "num_hidden_layers": 2,
    "hidden_size": 160,
    "intermediate_size": 288,
    "moe_intermediate_size": 160,
    "q_lora_rank": 160,
    "kv_lora_rank": 160,
    "quantization_config": block_fp8(),
}

VARIANTS = {
    "deepseek-v2-lite": Variant(V2_LITE, shards=2),
    "deepseek-v2": Variant(V2, shards=3),
    "deepseek-v3": Variant(V3, shards=3),
    "deepseek-v3-fp8": Variant(V3 | RAGGED_BLOCKS, shards=4),
    "moonlight": Variant(MOONLIGHT),
    "kimi-k2": Variant(KIMI | {"quantization_config": block_fp8()}, shards=2),
    "kimi-k2.5": Variant(
        KIMI | {"moe_intermediate_size": 96, "quantization_config": INT4_EXPERTS},
        shards=2,
        multimodal=True,
    ),
    "glm": Variant(GLM, shards=2),
    # At 448 rows a head, blocks straddle heads and the border between W_UK and W_UV.
    "glm-fp8": Variant(
        GLM | RAGGED_BLOCKS | heads(3) | {"qk_nope_head_dim": 192, "v_head_dim": 256}
    ),
    "deepseek-v3.2": Variant(V32, shards=2, seed=1),
    "deepseek-v3.2-fp8": Variant(
        V32 | RAGGED_BLOCKS | REAL_HEAD | heads(2) | {"index_head_dim": 128, "index_topk": 16}
    ),
    # Short prompts and early chunks are dense, and must still leave their keys for the indexer.
    "late-sparse": Variant(V32 | {"index_topk": 48, "first_k_dense_replace": 3}),
    "glm-5": Variant(GLM5),
    "glm-5.2": Variant(
        GLM5 | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
        seed=1,
    ),
    "youtu": Variant(YOUTU),
    "youtu-20-heads": Variant(YOUTU | heads(20) | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
    "llama": Variant(LLAMA, shards=2),
    "llama-tied": Variant(
        LLAMA | {"tie_word_embeddings": True, "rope_scaling": None, "torch_dtype": "float16"},
        dtype="F16",
    ),
    "qwen2": Variant(QWEN2),
    "qwen3": Variant(QWEN3),
    "real-heads-fp8": Variant(
        V3
        | REAL_HEAD
        | heads(2)
        | {"num_hidden_layers": 2, "quantization_config": block_fp8(scale_fmt="ue8m0")}
    ),
    # The shapes of the scales would suggest other block sizes than the config's.
    "oblong-blocks-fp8": Variant(
        V3 | RAGGED_BLOCKS | {"quantization_config": block_fp8(rows=96, columns=64)}
    ),
    "awkward-mla": Variant(
        V3
        | heads(3)
        | {
            "vocab_size": 99,
            "hidden_size": 57,
            "intermediate_size": 75,
            "moe_intermediate_size": 21,
            "n_routed_experts": 15,
            "n_group": 3,
            "q_lora_rank": 27,
            "kv_lora_rank": 41,
            "qk_nope_head_dim": 13,
            "qk_rope_head_dim": 10,
            "v_head_dim": 19,
            "torch_dtype": "float32",
        },
        dtype="F32",
    ),
    "awkward-gqa": Variant(
        QWEN2
        | {
            "vocab_size": 99,
            "hidden_size": 70,
            "intermediate_size": 45,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
        }
    ),
    "unequal-mscales": Variant(
        without(V3, "rope_theta", "rope_scaling")
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 20000.0,
                "factor": 40.0,
                "original_max_position_embeddings": 4096,
                "mscale": 1.0,
                "mscale_all_dim": 0.5,
            },
            "torch_dtype": "float16",
        },
        dtype="F16",
    ),
    "absent-mscales": Variant(V2_LITE | {"rope_scaling": yarn(40)}),
    "one-mscale": Variant(V3 | {"rope_scaling": yarn(40, mscale_all_dim=0.5)}),
    # The query latent is so faint that its norm feels even an epsilon of 1e-6.
    "large-epsilon": Variant(V3 | {"rms_norm_eps": 0.1}, gains={"q_a_proj": 0.002}),
    "half-split-rope": Variant(V3 | {"rope_interleave": False}),
    "unnormalised-router": Variant(V3 | {"norm_topk_prob": False, "first_k_dense_replace": 0}),
    "deepseek-v4": Variant(V4, shards=2, **V4_TRAITS),
    "deepseek-v4-fp4": Variant(
        V4
        | {
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128, 0],
            "num_hash_layers": 1,
            "hidden_size": 160,
            "num_attention_heads": 2,
            "head_dim": 128,
            "qk_rope_head_dim": 64,
            "o_groups": 2,
            "o_lora_rank": 80,
            "index_head_dim": 64,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "expert_dtype": "fp4",
            "quantization_config": block_fp8(scale_fmt="ue8m0"),
        },
        shards=3,
        **V4_TRAITS,
    ),
    # Its layers begin as Pro's do.
    "awkward-v4": Variant(
        V4
        | AWKWARD_V4
        | {
            "num_hidden_layers": 5,
            "compress_ratios": [128, 128, 4, 128, 4, 0],
            "num_hash_layers": 3,
            "torch_dtype": "float32",
        },
        dtype="F32",
        **V4_TRAITS,
    ),
    "long-mla": Variant(V3 | heads(2) | {"num_hidden_layers": 2}, tokens=1200),
    "long-gqa": Variant(LLAMA | {"hidden_size": 64, "num_attention_heads": 4}, tokens=1200),
}
V41_VARIANTS = {
    "deepseek-v4.1": Variant(V41, shards=2, **V41_TRAITS),
    "deepseek-v4.1-fp4": Variant(
        V41_DSPARK
        | {
            "hidden_size": 96,
            "num_attention_heads": 2,
            "head_dim": 128,
            "qk_rope_head_dim": 64,
            "o_groups": 2,
            "o_lora_rank": 32,
            "index_head_dim": 64,
            "n_routed_experts": 5,
            "moe_intermediate_size": 64,
            "dspark_n_routed_experts": 4,
            "engram_num_embeddings": [384, 552],
            "engram_n_heads": 2,
            "engram_head_dim": 64,
            "quantization_config": without(
                block_fp8(32, 32, scale_fmt="ue8m0", expert_dtype="fp4"), "fmt"
            ),
        },
        shards=3,
        multimodal=True,
        **V41_TRAITS,
    ),
    # At times, its candidates are just as many as a selection takes.
    "awkward-v4.1": Variant(
        V41
        | AWKWARD_V4
        | {
            "num_hidden_layers": 8,
            "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1],
            "kv_source_layer_ids": [1, 2, 4],
            "index_source_layer_ids": [1, 2, 4, 5, 7],
            "candidate_source_layer_id": 4,
            "candidate_topk_blocks": 3,
            "candidate_block_size": 5,
            "engram_layer_ids": [2, 7],
            "engram_num_embeddings": [630, 834],
            "engram_max_ngram_size": 3,
            "engram_vocab_size": 90,
            "engram_n_heads": 3,
            "engram_head_dim": 11,
            "engram_pad_token_id": 40,
            "engram_compressed_vocab_size": 61,
            "rope_scaling": without(AWKWARD_V4["rope_scaling"], "type") | {"rope_type": "yarn"},
            "dtype": "float32",
        },
        dtype="F32",
        **V41_TRAITS,
    ),
}
DSPARK_VARIANTS = {
    "deepseek-v4-dspark": Variant(
        V4
        | DSPARK
        | {"compress_ratios": [0, 4, 128, 4, 0, 0, 0], "dspark_target_layer_ids": [1, 2, 3]},
        shards=2,
        **V4_TRAITS,
    ),
    "deepseek-v4.1-dspark": Variant(V41_DSPARK, shards=2, **V41_TRAITS),
}
VARIANTS |= V41_VARIANTS | DSPARK_VARIANTS
V4_VARIANTS = ("deepseek-v4", "deepseek-v4-fp4", "awkward-v4")
# As published, their 4-bit experts multiply activations that are rounded to 8 bits.
ROUNDING_VARIANTS = ("kimi-k2.5", "deepseek-v4-fp4", "deepseek-v4.1-fp4")
