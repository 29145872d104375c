"""The two-dimensional targets of the paper's flow experiments."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

LogDensity = Callable[[Tensor], Tensor]


def _bump(x: Tensor, scale: float) -> Tensor:
    return -0.5 * (x / scale).square()


def _wave(z: Tensor) -> Tensor:
    return z[..., 1] - torch.sin(math.pi * z[..., 0] / 2)


def _walls(z: Tensor) -> Tensor:
    """The waves do not decay along z₁. This term makes them densities, and is small for |z₁| < 3."""
    return -((z[..., 0] / 4) ** 8)


def ring(z: Tensor) -> Tensor:
    lobes = torch.logaddexp(_bump(z[..., 0] - 2, 0.6), _bump(z[..., 0] + 2, 0.6))
    return _bump(z.norm(dim=-1) - 2, 0.4) + lobes


def wave(z: Tensor) -> Tensor:
    return _bump(_wave(z), 0.4) + _walls(z)


def split_wave(z: Tensor) -> Tensor:
    dip = 3 * _bump(z[..., 0] - 1, 0.6).exp()
    return torch.logaddexp(_bump(_wave(z), 0.35), _bump(_wave(z) + dip, 0.35)) + _walls(z)


ENERGIES: dict[str, LogDensity] = {"ring": ring, "wave": wave, "split wave": split_wave}
"""Unnormalised log-densities: −U₁ to −U₃ of Rezende and Mohamed 2015."""


def square_grid(reach: float, side: int) -> Tensor:
    """The centres of `[side, side]` cells that cover [−reach, reach]², with z₂ along the first axis."""
    axis = ((torch.arange(side) + 0.5) / side * 2 - 1) * reach
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)


def normal_lattice(count: int, shift: Tensor) -> Tensor:
    """`[count, 2]` points, each standard normal if `shift` is uniform, that cover the plane evenly.

    They are a Fibonacci lattice under the Box-Muller map. A mean over them has far less noise than one over
    independent points, which would hide the difference between two good fits.
    """
    index = torch.arange(count, dtype=torch.float64)
    outside = 1 - (index / count + shift[0]) % 1
    angle = 2 * math.pi * (index * (math.sqrt(5) - 1) / 2 + shift[1])
    return torch.view_as_real(torch.polar((-2 * outside.log()).sqrt(), angle)).float()


def log_normalizer(log_density: LogDensity, reach: float = 8.0, side: int = 400) -> float:
    """log Z by the midpoint rule."""
    log_sum = log_density(square_grid(reach, side).double()).logsumexp((0, 1))
    return float(log_sum) + 2 * math.log(2 * reach / side)


def _circles(s: Tensor) -> Tensor:
    angle = 4 * math.pi * s
    radius = torch.where(s < 0.5, 1.0, 0.5)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)


def _moons(s: Tensor) -> Tensor:
    angle = 2 * math.pi * s
    side = torch.where(s < 0.5, 1.0, -1.0)
    return torch.stack([angle.cos() - 0.5 * side, angle.sin() - 0.25 * side], 1)


CURVES = {"two circles": _circles, "two moons": _moons}
"""Each takes a uniform number to a point. The data are those points, with noise and enlarged."""
_NOISE = 0.06
_SCALE = 2.0


def draw(name: str, uniform: Tensor, normal: Tensor) -> Tensor:
    """Data from `[n]` uniform and `[n, 2]` normal numbers."""
    return _SCALE * (CURVES[name](uniform) + _NOISE * normal)


def true_log_prob(name: str, x: Tensor) -> Tensor:
    """The log-density of what `draw` gives, by quadrature along the curves."""
    nodes = _SCALE * CURVES[name]((torch.arange(512) + 0.5) / 512)
    scale = _SCALE * _NOISE
    kernels = _bump(torch.cdist(x, nodes), scale).logsumexp(-1)
    return kernels - math.log(2 * math.pi * scale**2 * len(nodes))
