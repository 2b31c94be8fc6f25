"""The logits that an oracle gave for each variant, and the measure of distance from them."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "golden"
EXACT = 1e-4  # What exact mode promises at every position.
GENERATED = 24  # A golden sequence ends with this many greedy tokens, which decoding must repeat.

DRAFTS_FILE = FOLDER / "drafts.npz"
DRAFTING_VARIANTS = (
    "deepseek-v3",
    "glm",
    "deepseek-v3.2",
    "deepseek-v3.2-fp8",
    "glm-5",
    "glm-5.2",
    "deepseek-v4",
    "deepseek-v4-fp4",
    "awkward-v4",
)
# The shortest, one whose drafts turn sparse, one whose drafts start a new page, and a long one.
DRAFTED_LENGTHS = (2, 8, 64, 75)

DSPARK_FILE = FOLDER / "dspark.npz"
DSPARK_DRAFTING_VARIANTS = ("deepseek-v4-dspark", "deepseek-v4.1-dspark", "deepseek-v4.1-fp4")
# A block that crosses a page, those around the first full window, and two after greedy tokens.
DSPARK_LENGTHS = (3, 8, 62, 128, 129, 130, 200, 277, 290)


class Golden(NamedTuple):
    tokens: list[int]
    positions: np.ndarray  # Those whose logits were kept.
    logits: np.ndarray
    weights_digest: str

    def save(self, name):
        np.savez(FOLDER / f"{name}.npz", **self._asdict())

    def errors(self, llm):
        return relative_errors(llm.logits(self.tokens)[self.positions], self.logits)


def load(name):
    with np.load(FOLDER / f"{name}.npz") as file:
        digest = str(file["weights_digest"])
        return Golden(file["tokens"].tolist(), file["positions"], file["logits"], digest)


def load_drafts(name):
    """Tokens, and the logits [lengths, drafts, vocabulary] after that many of them."""
    with np.load(DRAFTS_FILE) as file:
        return file[f"{name} tokens"].tolist(), file[f"{name} logits"]


def load_blocks(name):
    """DSpark's greedy blocks after each of `DSPARK_LENGTHS` tokens of the golden sequence.

    Returns tokens [lengths, rows], logits with the Markov bias [lengths, rows, vocabulary], and
    confidences before the sigmoid [lengths, rows].
    """
    with np.load(DSPARK_FILE) as file:
        logits = file[f"{name} logits"]
        return logits.argmax(-1), logits, file[f"{name} confidences"]


def relative_errors(actual, expected):
    """The relative L2 distance of each row. A NaN stays one, and so fails any `<`."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def weights_digest(checkpoint):
    digest = hashlib.sha256()
    for tensor in checkpoint.tensors.values():
        digest.update(tensor.data.tobytes())
    return digest.hexdigest()
