"""The kernel's headers, and what Python reads from them and writes into them."""

import graphlib
import re
import shutil
import subprocess

import pytest
import torch

import odeflow
from odeflow.backends.native.compiler.source import Passes, headers, kernel_source
from odeflow.backends.native.runtime.build import compiler_name
from odeflow.backends.native.runtime.job import packed
from odeflow.control import steps
from odeflow.methods.explicit.tableaus import TSIT5
from odeflow.methods.scheme import scheme_of
from tests.native.compare import program
from tests.support import TIGHT, close

CUDA_ONLY = re.compile(r"cuda|warp|thread")


@pytest.fixture(scope="module")
def field():
    weight = torch.ones(40, 40)
    return program(lambda t, y: (y @ weight).tanh(), torch.ones(4, 40))


def test_no_headers_include_each_other_in_a_circle(field):
    files = kernel_source(field, scheme_of(TSIT5), Passes.REVERSIBLE).files()
    includes = {name: re.findall(r'#include "(.+)"', text) for name, text in files.items()}
    assert set(graphlib.TopologicalSorter(includes).static_order()) == set(files)


@pytest.mark.skipif(not shutil.which(compiler_name()), reason="there is no C++ compiler")
def test_each_header_compiles_by_itself(field, tmp_path):
    together = program(lambda t, y: y.tanh(), torch.ones(4, 40), one_clock=True)
    own = {
        (field, Passes.ADJOINT): {"adjoint.h", "augment.h", "changes.h"},
        (together, Passes.ADJOINT): {"lockstep_adjoint.h"},
        (together, Passes.REVERSIBLE): {"batch.h", "lockstep.h", "rowwise.h"},
    }
    rest = {name for name in headers() if not CUDA_ONLY.match(name)}.difference(*own.values())
    for (lowered, passes), names in {**own, (field, Passes.REVERSIBLE): rest}.items():
        files = kernel_source(lowered, scheme_of(TSIT5), passes).files()
        for name, text in files.items():
            (tmp_path / name).write_text(text, "utf-8")
        command = [compiler_name(), "-std=c++17", "-fsyntax-only", "-w", "-xc++", *names]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_a_member_that_the_schema_lacks_is_an_error(field):
    assert packed("Job", field, {}, {"outputs": 3})[:16] == bytes(8) + (3).to_bytes(8, "little")
    with pytest.raises(KeyError, match="columns"):
        packed("Job", field, {}, {"columns": 3})


def test_the_kernel_follows_a_change_of_python_s_constants(monkeypatch):
    """With that much slack, every step that would reach half way lands."""
    monkeypatch.setattr(steps, "LANDING_SLACK", 1.0)
    options = {"controller": odeflow.Controller(first_step=0.6), "per_sample": True, **TIGHT}
    for backend in ("eager", "native"):
        solution = odeflow.solve(
            lambda t, y: y * 0 + 1.25, torch.zeros(2, 5), [0, 1], backend=backend, **options
        )
        close(solution.ys[-1], 1.25)
        assert solution.stats.accepted.tolist() == [1, 1]
