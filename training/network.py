"""DeepSeek V3.2 in miniature, for training. Parameters have the names of the checkpoint's tensors.

Attention is trained at a low rank, which is what a CPU can afford. `export` spreads it over V3.2's
widths without changing a logit.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from batches import Batch

HIDDEN = 128
LAYERS = 4
HEADS = 4
CONTENT_RANK = 32
VALUE_RANK = 32
ROPE_WIDTH = 64
ROPE_THETA = 10000
INDEX_HEADS = 4
INDEX_WIDTH = 128
INDEX_TOPK = 32
DENSE_WIDTH = 256
EXPERTS = 8
EXPERTS_PER_TOKEN = 2
SHARED_EXPERTS = 2
EXPERT_WIDTH = 64
GROUPS = 4
GROUPS_KEPT = 2
EPSILON = 1e-6
_BALANCING_STEP = 1e-3


@dataclass
class Pass:
    """What every layer needs to know of one step."""

    batch: Batch
    trains_indexer: bool
    sparse: bool
    indexer_losses: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        frequencies = ROPE_THETA ** -(torch.arange(0, ROPE_WIDTH, 2) / ROPE_WIDTH)
        angles = self.batch.positions[:, None, None] * frequencies
        self.turns = torch.polar(torch.ones_like(angles), angles)  # [tokens, 1, pairs]
        longest = max(self.batch.lengths)
        self.causal = torch.full((longest, longest), -torch.inf).triu(1)

    def rotate_interleaved(self, x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns).flatten(-2)

    def rotate_half_split(self, x: Tensor) -> Tensor:
        """The first ROPE_WIDTH entries of each head."""
        real, imaginary, rest = x.tensor_split([ROPE_WIDTH // 2, ROPE_WIDTH], -1)
        turned = torch.complex(real, imaginary) * self.turns
        return torch.cat([turned.real, turned.imag, rest], -1)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _norm() -> nn.RMSNorm:
    return nn.RMSNorm(HIDDEN, EPSILON)


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq_b = _linear(HIDDEN, INDEX_HEADS * INDEX_WIDTH)
        self.wk = _linear(HIDDEN, INDEX_WIDTH)
        self.k_norm = nn.LayerNorm(INDEX_WIDTH, EPSILON)
        self.weights_proj = _linear(HIDDEN, INDEX_HEADS)

    def forward(self, x: Tensor, query_latent: Tensor, step: Pass) -> list[Tensor]:
        """The scores of each sequence, as [queries, keys]."""
        queries = step.rotate_half_split(self.wq_b(query_latent).unflatten(1, (INDEX_HEADS, -1)))
        keys = step.rotate_half_split(self.k_norm(self.wk(x))[:, None])[:, 0]
        weights = self.weights_proj(x) * (INDEX_HEADS * INDEX_WIDTH) ** -0.5
        parts = (tensor.split(step.batch.lengths) for tensor in (queries, keys, weights))
        return [
            (w[:, None] @ (q @ k.T).relu())[:, 0] + step.causal[: len(k), : len(k)]
            for q, k, w in zip(*parts, strict=True)
        ]


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_a_proj = _linear(HIDDEN, HIDDEN)
        self.q_a_layernorm = _norm()
        self.q_b_proj = _linear(HIDDEN, HEADS * (CONTENT_RANK + ROPE_WIDTH))
        self.kv_a_proj_with_mqa = _linear(HIDDEN, HIDDEN + ROPE_WIDTH)
        self.kv_b_proj = _linear(HIDDEN, HEADS * (CONTENT_RANK + VALUE_RANK))
        self.o_proj = _linear(HEADS * VALUE_RANK, HIDDEN)
        self.indexer = Indexer()

    def forward(self, x: Tensor, step: Pass) -> Tensor:
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        by_head = self.q_b_proj(query_latent).unflatten(1, (HEADS, -1))
        content, rotary = by_head.split([CONTENT_RANK, ROPE_WIDTH], -1)
        queries = torch.cat([content, step.rotate_interleaved(rotary)], -1)

        latent, rotary = self.kv_a_proj_with_mqa(x).split([HIDDEN, ROPE_WIDTH], -1)
        by_head = self.kv_b_proj(functional.rms_norm(latent, [HIDDEN], eps=EPSILON))
        content, values = by_head.unflatten(1, (HEADS, -1)).split([CONTENT_RANK, VALUE_RANK], -1)
        rotary = step.rotate_interleaved(rotary[:, None]).expand(-1, HEADS, -1)
        keys = torch.cat([content, rotary], -1)

        # The indexer learns from attention, and attention learns nothing from the indexer.
        index = self.indexer(x.detach(), query_latent.detach(), step) if step.trains_indexer else []
        parts = (tensor.split(step.batch.lengths) for tensor in (queries, keys, values))
        outputs = []
        for sequence, (q, k, v) in enumerate(zip(*parts, strict=True)):
            mask = step.causal[: len(k), : len(k)]
            scale = k.shape[-1] ** -0.5
            scores = torch.baddbmm(mask, q.transpose(0, 1), k.permute(1, 2, 0), alpha=scale)
            if index:
                step.indexer_losses.append(_imitation_loss(index[sequence], scores.detach()))
            if step.sparse and len(k) > INDEX_TOPK:
                chosen = index[sequence].detach().topk(INDEX_TOPK, sorted=False).indices
                scores = scores + torch.full_like(mask, -torch.inf).scatter_(1, chosen, 0)
            outputs.append((scores.softmax(-1) @ v.transpose(0, 1)).transpose(0, 1))
        return self.o_proj(torch.cat(outputs).flatten(1))


def _imitation_loss(index_scores: Tensor, scores: Tensor) -> Tensor:
    """The KL divergence from dense attention, averaged over heads, summed over queries."""
    wanted = scores.softmax(-1).mean(0)
    predicted = index_scores.log_softmax(-1).clamp(min=-1e4)  # The future is at minus infinity.
    return functional.kl_div(predicted, wanted, reduction="sum")


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_proj = _linear(HIDDEN, width)
        self.up_proj = _linear(HIDDEN, width)
        self.down_proj = _linear(width, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, HIDDEN) * HIDDEN**-0.5)
        self.register_buffer("e_score_correction_bias", torch.zeros(EXPERTS))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The experts of each token and their weights. Training nudges the load towards even."""
        scores = functional.linear(x, self.weight).sigmoid()
        keys = (scores.detach() + self.e_score_correction_bias).unflatten(1, (GROUPS, -1))
        worst = keys.topk(2).values.sum(-1).topk(GROUPS - GROUPS_KEPT, largest=False).indices
        keys[torch.arange(len(x))[:, None], worst] = -torch.inf
        experts = keys.flatten(1).topk(EXPERTS_PER_TOKEN).indices
        if self.training:
            load = experts.flatten().bincount(minlength=EXPERTS).float()
            self.e_score_correction_bias += _BALANCING_STEP * (load.mean() - load).sign()
        weights = scores.gather(1, experts)
        return experts, weights / weights.sum(1, keepdim=True)


class Moe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = Router()
        self.experts = nn.ModuleList(Mlp(EXPERT_WIDTH) for _ in range(EXPERTS))
        self.shared_experts = Mlp(SHARED_EXPERTS * EXPERT_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        experts, weights = (tensor.flatten() for tensor in self.gate(x))
        order = experts.argsort()
        rows = order // EXPERTS_PER_TOKEN
        inputs = x.index_select(0, rows).split(experts.bincount(minlength=EXPERTS).tolist())
        outputs = torch.cat([mlp(part) for mlp, part in zip(self.experts, inputs, strict=True)])
        return self.shared_experts(x).index_add(0, rows, outputs * weights[order, None])


class Layer(nn.Module):
    def __init__(self, dense: bool = False) -> None:
        super().__init__()
        self.input_layernorm = _norm()
        self.self_attn = Attention()
        self.post_attention_layernorm = _norm()
        self.mlp = Mlp(DENSE_WIDTH) if dense else Moe()

    def forward(self, hidden: Tensor, step: Pass) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), step)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class DraftLayer(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.enorm = _norm()
        self.hnorm = _norm()
        self.eh_proj = _linear(2 * HIDDEN, HIDDEN)
        self.shared_head = nn.ModuleDict({"norm": _norm()})

    def draft(self, embedded: Tensor, state: Tensor, step: Pass) -> Tensor:
        joined = torch.cat([self.enorm(embedded), self.hnorm(state)], 1)
        return self.shared_head["norm"](self(self.eh_proj(joined), step))


class Network(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocab_size, HIDDEN)
        self.layers = nn.ModuleList(Layer(dense=index == 0) for index in range(LAYERS))
        self.norm = _norm()
        self.lm_head = _linear(HIDDEN, vocab_size)
        self.draft_layer = DraftLayer()

    def forward(self, step: Pass) -> Tensor:
        """The states that the head and the draft layer read."""
        hidden = self.embed_tokens(step.batch.tokens)
        for layer in self.layers:
            hidden = layer(hidden, step)
        return self.norm(hidden)

    def draft(self, tokens: Tensor, state: Tensor, step: Pass) -> Tensor:
        return self.draft_layer.draft(self.embed_tokens(tokens), state, step)
