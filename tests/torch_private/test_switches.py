"""PyTorch's process-wide switches are changed for a solve, and left as they were."""

import subprocess
import sys
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import odeflow
import odeflow.torchdiffeq as dropin
from odeflow.torch_private.switches import WITHOUT_REENTRY, Override
from odeflow.torch_private.transforms import is_reentrant

SCRIPT = """
import torch, odeflow
b = torch.backends
{setting}

def switches():
    products = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv
    found = [product.fp32_precision for product in products]
    for read in (lambda: b.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("unreadable")
    return found

before, inside = switches(), []
odeflow.solve(lambda t, y: (inside.extend(switches()[:5]), -y)[1], torch.ones(1), [0, 1])
assert set(inside) <= {{"none", "ieee"}}, inside
assert switches() == before, (switches(), before)
"""


@pytest.mark.parametrize(
    "setting", ["torch.set_float32_matmul_precision('medium')", "b.fp32_precision = 'tf32'"]
)
def test_either_kind_of_switch(setting):
    subprocess.run([sys.executable, "-c", SCRIPT.format(setting=setting)], check=True)


@pytest.mark.parametrize(
    ("solve", "rounds"),
    [
        (lambda *given: odeflow.solve(*given).ys, False),
        (lambda *given: odeflow.solve(*given, gradient="adjoint").ys, False),
        (lambda *given: odeflow.solve(*given, method="kvaerno5", step_size=0.5).ys, False),
        (lambda *given: dropin.odeint_adjoint(*given, adjoint_params=()), False),
        (lambda *given: odeflow.solve(*given, step_size=0.5).ys, True),
    ],
)
def test_tf32_is_off_in_both_passes_wherever_there_is_a_tolerance(solve, rounds):
    allowed = set()

    def field(t, y):
        allowed.add(torch.backends.cudnn.allow_tf32)
        return -y

    solve(field, torch.ones(1, requires_grad=True), torch.tensor([0.0, 1])).sum().backward()
    assert allowed == {rounds} and torch.backends.cudnn.allow_tf32


def test_an_error_in_the_field_leaves_the_switch_as_it_was():
    with pytest.raises(ZeroDivisionError):
        odeflow.solve(lambda t, y: 1 / 0, torch.ones(1), [0, 1])
    assert torch.backends.cudnn.allow_tf32


def test_a_change_lasts_until_the_last_of_overlapping_threads_leaves():
    log, entered, left = [], threading.Event(), threading.Event()
    override = Override(lambda: (log.append("changed"), lambda: log.append("undone"))[1])

    def outlast():
        with override:
            entered.set()
            left.wait()
            log.append("still inside")

    with override:
        thread = threading.Thread(target=outlast)
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert log == ["changed", "still inside", "undone"]


def test_checkpoints_are_reentrant_again_afterwards():
    def node():
        return checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True).grad_fn

    with WITHOUT_REENTRY:
        assert not is_reentrant(node())
    assert is_reentrant(node())
