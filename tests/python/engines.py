"""Ways to open a model, in this process or in another."""

import os
import re
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest

import abyssal
import commands
from abyssal import _core
from abyssal._models.loading import locate_config
from abyssal._runtime.options import make_options

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
INSTRUCTION_SETS = {
    "scalar": set(),
    "avx2": _AVX2,
    "avx-vnni": _AVX2 | {"avx_vnni"},
    "avx512": _AVX512,
    "avx512-vnni": _AVX512 | {"avx512_vnni"},
    "avx512-vbmi": _AVX512 | {"avx512_vnni", "avx512vbmi"},
    "amx": _AVX512 | {"avx512_vnni", "avx512vbmi", "amx_tile", "amx_int8"},
    "neon": {"asimd"},
    "dotprod": {"asimddp"},
    "i8mm": {"asimddp", "i8mm", "bf16"},
}
_ROUNDING_SETS = {"avx512-bf16": _AVX512 | {"avx512_vnni", "avx512_bf16"}}


def cpu_has(isa):
    """Asks the system, so that an engine which wrongly refuses a set fails and is not skipped."""
    cpuinfo = Path("/proc/cpuinfo")
    needs = (INSTRUCTION_SETS | _ROUNDING_SETS)[isa]
    return needs <= set(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def load(folder, **options):
    """Tiny models gain nothing from more threads or a larger cache."""
    return abyssal.LLM(folder, **({"threads": 1, "max_context": 2048} | options))


def bare(model, **options):
    """The C++ engine alone."""
    options = make_options(**({"threads": 1, "max_context": 256} | options))
    return _core.Engine.load(locate_config(model), options)


def exact(folder, **options):
    return load(folder, weights="f32", cache="f32", **options)


def convert(source, out, **options):
    _core.convert(source, out, make_options(**options))
    return out


def refusal(function, *args, **kwargs):
    """The message with which the call fails, which must be one line."""
    with pytest.raises(abyssal.Error) as caught:
        function(*args, **kwargs)
    assert len(str(caught.value).splitlines()) == 1
    return str(caught.value)


def logprob_table(completion):
    """[steps, vocabulary], for a completion that asked for the log-probability of every token."""
    return np.array([[value for _, value in sorted(step.best)] for step in completion.logprobs])


def resident_bytes(field="VmRSS"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def refusal_under_limit(kind, size, *arguments):
    """The one line with which a command fails when it has only `size` of a resource."""
    process = subprocess.run(
        commands.command_line(*arguments),
        preexec_fn=lambda: resource.setrlimit(kind, (size, size)),
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each would take address space.
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (1, ""), process.stderr
    [line] = process.stderr.splitlines()
    return line
