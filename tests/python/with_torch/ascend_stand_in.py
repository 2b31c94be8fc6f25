"""`torch_npu`'s two fused operators on a CPU, from the schemas and docs in its release 2.14.

It has only the layouts TND and PA_BSND, and refuses whatever the vendor rules out.
"""

import collections

import torch


def require(condition, rule):
    if not condition:
        raise RuntimeError(rule)


class StandIn:
    def __init__(self):
        self.calls = collections.Counter()

    def npu_lightning_indexer(
        self,
        query,
        key,
        weights,
        *,
        actual_seq_lengths_query=None,
        actual_seq_lengths_key=None,
        block_table=None,
        layout_query="BSND",
        layout_key="BSND",
        sparse_count=2048,
        sparse_mode=3,
    ):
        self.calls["indexer"] += 1
        require((layout_query, layout_key) == ("TND", "PA_BSND"), "unsupported layouts")
        self.check_floats(query, key, weights)
        require(query.shape[1] <= 64 and query.shape[2] == 128, "query must be [T, N <= 64, 128]")
        require(key.shape[2:] == (1, 128) and weights.shape == query.shape[:2], "wrong shapes")
        require(1 <= sparse_count <= 2048 or sparse_count in range(0, 8193, 1024), "sparse_count")
        indices = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
        lengths = actual_seq_lengths_query, actual_seq_lengths_key
        for row, table, visible in self.rows(query, key, *lengths, block_table, sparse_mode):
            keys = self.look_up(key, table, torch.arange(visible))
            scores = weights[row].float() @ (query[row].float() @ keys.T).relu()
            best = scores.topk(min(visible, sparse_count)).indices
            indices[row, 0, : len(best)] = best
        return indices, torch.empty(0)

    def npu_sparse_flash_attention(
        self,
        query,
        key,
        value,
        sparse_indices,
        scale_value,
        *,
        block_table=None,
        actual_seq_lengths_query=None,
        actual_seq_lengths_kv=None,
        query_rope=None,
        key_rope=None,
        sparse_block_size=1,
        layout_query="BSND",
        layout_kv="BSND",
        sparse_mode=3,
        attention_mode=0,
    ):
        self.calls["attention"] += 1
        require((layout_query, layout_kv) == ("TND", "PA_BSND"), "unsupported layouts")
        require((attention_mode, sparse_block_size) == (2, 1), "only absorbed MLA, by tokens")
        require(query_rope is not None and key_rope is not None, "RoPE must come apart")
        self.check_floats(query, key, value, query_rope, key_rope)
        require((query.shape[2], query_rope.shape[2]) == (512, 64), "widths must be 512 and 64")
        require(query.shape[1] in [2**power for power in range(8)], "heads must be a power of two")
        require(sparse_indices.dtype == torch.int32 and sparse_indices.is_contiguous(), "int32")
        require(sparse_indices.shape[:2] == (len(query), 1), "indices must be [T, 1, count]")
        out = torch.empty_like(query)
        lengths = actual_seq_lengths_query, actual_seq_lengths_kv
        for row, table, visible in self.rows(query, key, *lengths, block_table, sparse_mode):
            listed = sparse_indices[row, 0].long()
            positions = listed[: int((listed >= 0).sum())]
            require((positions >= 0).all(), "valid indices must come first")
            require((positions < visible).all(), "an index is not a visible position")
            scores = query[row].float() @ self.look_up(key, table, positions).T
            scores += query_rope[row].float() @ self.look_up(key_rope, table, positions).T
            out[row] = (scores * scale_value).softmax(-1) @ self.look_up(value, table, positions)
        return out, torch.empty(0), torch.empty(0)

    def check_floats(self, *tensors):
        for tensor in tensors:
            require(tensor.dtype in (torch.bfloat16, torch.float16), "16-bit floats only")
            require(tensor.is_contiguous(), "tensors must be contiguous")

    def rows(self, query, key, totals, lengths, table, sparse_mode):
        """Each row with its sequence's pages and the number of keys that it sees."""
        require({totals.dtype, lengths.dtype, table.dtype} == {torch.int32}, "lengths are int32")
        require(len(totals) == len(lengths) == len(table), "each must have B entries")
        starts = [0, *totals.tolist()]
        require(starts == sorted(starts) and starts[-1] == len(query), "not running totals of T")
        require(0 <= lengths.min() <= lengths.max() <= table.shape[1] * key.shape[1], "too long")
        for sequence, length in enumerate(lengths.tolist()):
            end = starts[sequence + 1]
            require(end - starts[sequence] <= length, "more queries than keys")
            for row in range(starts[sequence], end):
                yield row, table[sequence].long(), length - (end - 1 - row) * (sparse_mode == 3)

    def look_up(self, pages, table, positions):
        size = pages.shape[1]
        return pages[table[positions // size], positions % size, 0].float()
