"""The aarch64 build, on three emulated processors or on this one. `make test-arm` runs these."""

import itertools
import os
import platform
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import abyssal
import commands
import engines
import golden
from abyssal._models.loading import DEMO_FOLDER
from variants import DSPARK_VARIANTS, V41_VARIANTS, VARIANTS

BUILD = Path(__file__).resolve().parents[3] / "build" / "arm"
WITH_KLEIDIAI = "KleidiAI_DIR-NOTFOUND" not in (BUILD / "CMakeCache.txt").read_text()
# All tables share their float kernels. So unless this is set, those run on one processor each.
THOROUGH = bool(os.environ.get("THOROUGH"))
# One stands for V4.1, and no other needs a kernel of its own.
NAMES = [*(name for name in VARIANTS if name not in V41_VARIANTS | DSPARK_VARIANTS), "awkward-v4.1"]


class Processor(NamedTuple):
    emulator: tuple[str, ...]
    best: str  # Of our own kernel tables.

    def run(self, program, *arguments, isa=""):
        line = [*self.emulator, BUILD / "tests" / "arm" / program, *map(str, arguments)]
        environment = os.environ | {"ABYSSAL_ISA": isa}
        result = subprocess.run(line, capture_output=True, env=environment)
        assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
        return result.stdout, result.stderr.decode()


if platform.machine() == "aarch64":
    [*_, BEST] = filter(engines.cpu_has, ("neon", "dotprod", "i8mm"))
    PROCESSORS = {"native": Processor((), BEST)}
else:
    PROCESSORS = {
        name: Processor(("qemu-aarch64", "-cpu", name), best)
        for name, best in (("cortex-a72", "neon"), ("neoverse-n1", "dotprod"), ("max", "i8mm"))
    }
OLDEST = next(iter(PROCESSORS.values()))
every_processor = pytest.mark.parametrize("processor", PROCESSORS.values(), ids=PROCESSORS)


@every_processor
def test_the_operation_suite(processor):
    """On every table that the processor has."""
    tests = "*MatchesTheReference*:Operations.*:*IgnoresTheThreadCount/*_q4"
    if not THOROUGH and processor is not OLDEST:
        products = (
            "linear_*8",
            "linear_q5",
            "linear_*_k",
            "linear_iq*",
            "linear_mxfp4",
            "linear_bf16",
            "*_q4",
            "mlp_q8",
            "experts_q8",
            "select_q8",
        )
        tests = ":".join(
            [*(f"*Reference/{name}" for name in products), "Operations.A*:Operations.I*"]
        )
    output, _ = processor.run("arm_operations", f"--gtest_filter={tests}")
    assert b"OK ] Operations/Suite.MatchesTheReference/linear_q4" in output


@pytest.mark.parametrize(
    ("name", "cpu"),
    [*itertools.product(NAMES, PROCESSORS)]
    if THOROUGH
    else [*zip(NAMES, itertools.cycle(PROCESSORS))],
)
def test_exact_mode_matches_transformers(checkpoint, tmp_path, name, cpu):
    processor = PROCESSORS[cpu]
    expected = golden.load(name)
    folder = checkpoint(name)
    if name in V41_VARIANTS:  # The driver can't read a tokenizer, so needs Engram's classes stored.
        folder = tmp_path / "converted"
        commands.output_of("convert", checkpoint(name), folder, "--weights", "f32")
    arguments = ("logits", folder, 45, *expected.tokens)
    output, kernels = processor.run("arm_driver", *arguments, isa=processor.best)
    logits = np.frombuffer(output, np.float32).reshape(len(expected.tokens), -1)
    assert kernels == processor.best
    assert golden.relative_errors(logits[expected.positions], expected.logits).max() < golden.EXACT


@every_processor
@pytest.mark.parametrize("isa", ["", "kleidiai"])
def test_the_bundled_model_answers_in_q4_with_drafts(processor, isa):
    if isa and not WITH_KLEIDIAI:
        pytest.skip("KleidiAI is not installed, so the code that calls it was only compiled")
    if isa and processor.best == "neon":
        pytest.skip("KleidiAI needs the dot product")
    llm = abyssal.LLM("demo")
    prompt = llm.apply_chat_template([{"role": "user", "content": "What is 418 + 267?"}])
    output, kernels = processor.run("arm_driver", "generate", DEMO_FOLDER, 100, *prompt, isa=isa)
    accepted, *tokens = map(int, output.split())
    assert kernels == (isa or processor.best)
    assert "The sum is 685" in llm.detokenize(tokens)
    assert accepted > len(tokens) / 5


def test_a_conversion_has_the_same_bytes_on_both_architectures(checkpoint, tmp_path):
    source = checkpoint("deepseek-v3.2-fp8")
    OLDEST.run("arm_driver", "convert", source, tmp_path / "arm")
    commands.output_of("convert", source, tmp_path / "here", "--weights", "q4")
    there, here = ((tmp_path / each / "model.abyssal").read_bytes() for each in ("arm", "here"))
    assert there == here
