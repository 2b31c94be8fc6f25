"""Random weights can't judge a quantiser, so this scores a trained model from the hub."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.oracle
def test_q4_beats_plain_rounding_and_q8_is_ten_times_closer(hub_model):
    command = [sys.executable, ROOT / "bench" / "quantization.py", hub_model]
    command += ["--text", ROOT / "LICENSE"]
    command += ["--max-tokens", "2000", "--only", "rtn-q4_0", "q4", "q8", "--json"]
    scores = json.loads(subprocess.check_output(command))
    divergence = {case: score["kl_divergence"] for case, score in scores.items()}
    assert divergence["q4"] < divergence["rtn-q4_0"]
    assert 0 < divergence["q8"] <= divergence["q4"] / 10
