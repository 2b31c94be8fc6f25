"""Finds token sequences in which no choice of a model hangs on rounding.

A model with many selections has a near tie somewhere under almost any seed. But a token changes no
choice before its own, so the first doubtful token is drawn again until there is none.
"""

import generate
import torch

import checkpoints
import golden

# Rounding adds up to about 1e-5 over ten layers.
LEAST_MARGIN = 2 * generate.LEAST_MARGIN
MOST_PASSES = 2000


class RowMargins(torch.overrides.TorchFunctionMode):
    """For each row, the least gap at the edge of any top-k, relative to the largest key there."""

    def __init__(self):
        super().__init__()
        self.margins = torch.tensor(torch.inf)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            keys, taken = args[0].flatten(0, -2).sort(descending=True).values, result[0].shape[-1]
            if taken < keys.shape[-1]:
                largest = keys.nan_to_num(posinf=0, neginf=0).abs().amax(-1)
                gaps = (keys[:, taken - 1] - keys[:, taken]) / largest
                gaps = gaps.where(keys[:, taken].isfinite(), torch.inf)
                self.margins = self.margins.minimum(gaps)
        elif function is torch.copysign:  # Engram's gate is a root, which is steep near zero.
            self.margins = self.margins.minimum(args[1][0].abs().amin(-1) / 10)
        return result


def clear_sequence(run, variant):
    """Tokens with a greedy end, and their least margin. `run` turns tokens into logits."""
    vocabulary, start = variant.config["vocab_size"], variant.tokens - golden.GENERATED
    prompt = checkpoints.random_tokens(start, variant.seed, vocabulary)
    tokens = prompt
    for attempt in range(MOST_PASSES):
        with RowMargins() as rows:
            logits = run(tokens)
        rows.margins[start - 1 :].clamp_(max=leads(logits[start - 1 :]))
        if doubtful := (rows.margins < LEAST_MARGIN).nonzero().flatten().tolist():
            [other] = checkpoints.random_tokens(1, f"attempt {attempt}", vocabulary)
            prompt[min(doubtful[0], start - 1)] = other
            tokens = prompt
        elif len(tokens) == variant.tokens:
            return tokens, rows.margins.min().item()
        else:
            tokens = [*tokens, logits[-1].argmax().item()]
    raise SystemExit("some choice always hangs on rounding; change the seed")


def leads(logits):
    """How far each row's best logit is ahead."""
    ordered = logits.sort().values
    return (ordered[:, -1] - ordered[:, -2]) / logits.abs().amax(-1)
