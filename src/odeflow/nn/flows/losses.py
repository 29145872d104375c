"""Three ways to train a `CNF`. Each gives a loss for every point: take the mean."""

from collections.abc import Callable

import torch
from torch import Tensor

from odeflow.nn.flows.cnf import CNF
from odeflow.problem.errors import InputError


def likelihood_loss(flow: CNF, x: Tensor, context: Tensor | None = None) -> Tensor:
    """−log q(x), plus the flow's regularisers from the same solve."""
    path = flow.transport(x, (1.0, 0.0), context, regularize=True)
    return path.cost - flow.noise_log_prob(path.points[-1]) - path.log_det[-1]


def reverse_kl_loss(
    flow: CNF, log_density: Callable[[Tensor], Tensor], n: int, context: Tensor | None = None
) -> Tensor:
    """log q(x) − log p̃(x) at `n` samples of the flow, plus its regularisers.

    For an unnormalised density p̃ = Z·p, the mean is KL(q‖p) − log Z.
    """
    z = flow.sample_noise(n, context)
    path = flow.transport(z, (0.0, 1.0), context, regularize=True)
    target = log_density(path.points[-1])
    if target.shape != path.cost.shape:
        raise InputError(f"log_density gave shape {tuple(target.shape)}. Return one value a point.")
    return flow.noise_log_prob(z) - path.log_det[-1] - target + path.cost


def flow_matching_loss(
    flow: CNF,
    x: Tensor,
    context: Tensor | None = None,
    *,
    noise: Tensor | None = None,
    t: Tensor | None = None,
) -> Tensor:
    """The mean square of f(t, (1 − t)z + tx) − (x − z), which needs no solve (Lipman et al. 2022).

    The field gets a time for each row, shaped `[rows, 1, ...]`.

    Args:
        flow: The flow whose field is trained.
        x: Data, `[*batch, *features]`.
        context: As for `log_prob`.
        noise: The z paired with each point; by default standard normal.
        t: The time for each point, `[*batch]`; by default uniform on [0, 1].
    """
    batch, (x, *args) = flow.rows(x, context)
    z = torch.randn_like(x) if noise is None else noise.reshape(x.shape)
    t = torch.rand(len(x), dtype=x.dtype, device=x.device) if t is None else t
    t = t.reshape(len(x), *[1] * (x.ndim - 1))
    error = flow.field(t, torch.lerp(z, x, t), *args) - (x - z)
    return error.square().flatten(1).mean(1).reshape(batch)
