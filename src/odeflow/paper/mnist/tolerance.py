"""Figure 3 (a) to (c), and accuracy against tolerance: one trained ODE-Net under other solvers."""

import copy
import itertools
import time
import warnings
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from odeflow.gradients.adjoint import Adjoint
from odeflow.nn.block import ODEBlock
from odeflow.paper.mnist.data import Digits
from odeflow.paper.mnist.models import METHODS, Classifier, block
from odeflow.paper.mnist.schedules import BATCH
from odeflow.paper.plain_adjoint import plain_adjoint
from odeflow.problem.devices import float64_device, in_float64
from odeflow.problem.errors import DriftWarning
from odeflow.workflows.training.progress import progress_bar

TOLERANCES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
REFERENCE = 1e-7
IMAGES = 16 * BATCH
FEW = 16


class Gradients(NamedTuple):
    """Two adjoints of the mean loss on `FEW` images. Errors are relative, against a float64 solve.

    Attributes:
        nfe: Of the forward pass, and `error` that of its result.
        plain_nfe: Of Algorithm 1 as written, and `plain_error` that of its gradient for the field's weights.
        guarded_nfe: The same for `Adjoint(seminorm=True)`; None if it drifted and used checkpoints.
    """

    nfe: int
    error: float
    plain_nfe: int
    plain_error: float
    guarded_nfe: int | None
    guarded_error: float


class Setting(NamedTuple):
    """One method at one tolerance. `batch_nfe` and `seconds` are medians over the batches' forward passes."""

    method: str
    tolerance: float
    batch_nfe: float
    seconds: float
    test_error_percent: float
    few: Gradients


def _reference(model: Classifier, few: Tensor, labels: Tensor) -> list[Tensor]:
    device = float64_device(few.device)
    double = copy.deepcopy(model).to(device).double()
    flow = block(double.field, "dopri5", REFERENCE)
    return _differentiate(flow, double.head, in_float64(few), labels.to(device))


def sweep(model: Classifier, test: Digits, device: torch.device) -> list[Setting]:
    """Every method at every tolerance, on the first `IMAGES` test images."""
    with torch.no_grad():
        batches = [model.stem(images) for images in test.pixels(slice(IMAGES), device).split(BATCH)]
    few = batches[0][:FEW]
    labels = test.labels[:FEW].to(device)
    exact = _reference(model, few, labels)
    settings = []
    with progress_bar("tolerances", len(METHODS) * len(TOLERANCES)) as bar:
        for method, tolerance in itertools.product(METHODS, TOLERANCES):
            flow = block(model.field, method, tolerance, Adjoint(seminorm=True))
            guesses, nfe, seconds = zip(*(_classify(flow, model.head, x) for x in batches), strict=True)
            wrong = 100 * (torch.cat(guesses) != test.labels[:IMAGES]).double().mean().item()
            gradients = _compare(flow, model, few, labels, exact)
            settings.append(Setting(method, tolerance, median(nfe), median(seconds), wrong, gradients))
            bar.update()
    return settings


@torch.no_grad()
def _classify(flow: ODEBlock, head: nn.Module, features: Tensor) -> tuple[Tensor, int, float]:
    start = time.perf_counter()
    guesses = head(flow(features)).argmax(1).cpu()
    assert flow.stats is not None
    return guesses, flow.stats.nfe, time.perf_counter() - start


def _differentiate(flow: ODEBlock, head: nn.Module, features: Tensor, labels: Tensor) -> list[Tensor]:
    """The flow's end, and the loss's gradients by that and by each of the field's weights."""
    end = flow(features)
    loss = nn.functional.cross_entropy(head(end), labels)
    return [end.detach(), *torch.autograd.grad(loss, [end, *flow.parameters()])]


def _compare(
    flow: ODEBlock, model: Classifier, few: Tensor, labels: Tensor, exact: list[Tensor]
) -> Gradients:
    with torch.no_grad():  # As in the paper: without the checks that a solve makes for a gradient's sake.
        end = flow(few)
    forward = flow.stats
    with warnings.catch_warnings(record=True, action="always", category=DriftWarning) as caught:
        _, cotangent, *guarded = _differentiate(flow, model.head, few, labels)
    assert forward is not None and flow.stats is not None
    times = torch.tensor([0.0, 1.0])
    plain = plain_adjoint(model.field, list(flow.parameters()), end, cotangent, times, **flow.options)
    return Gradients(
        forward.nfe,
        _distance([end], exact[:1]),
        plain.stats.nfe,
        _distance([path[-1] for path in plain.ys[2:]], exact[2:]),
        None if any(warning.category is DriftWarning for warning in caught) else flow.stats.backward_nfe,
        _distance(guarded, exact[2:]),
    )


def _distance(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    x, y = map(nn.utils.parameters_to_vector, (found, exact))
    return ((x.to(y.device) - y).norm() / y.norm()).item()
