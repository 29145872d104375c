"""Signals written out one channel at a time, and a linear system's response to them by quadrature."""

import numpy as np
import torch

NODES, WEIGHTS = map(torch.from_numpy, np.polynomial.legendre.leggauss(10))


def pieces(times, values, kind):
    """Of one channel: each piece's start and end, and a function that gives its value and its slope."""
    kept = ~(times.isnan() | values.isnan())
    times, values = times[kept], values[kept]
    slopes = values.diff() / times.diff()
    far = times.new_tensor(1e9)
    yield -far, times[0], _level(values[0])
    for k in range(len(times) - 1):
        first = slopes[max(k - 1, 0)] if kind == "cubic" else slopes[k]
        curve = _hermite(times[k], times[k + 1], values[k], values[k + 1], first, slopes[k])
        yield times[k], times[k + 1], _level(values[k]) if kind == "hold" else curve
    yield times[-1], far, _level(values[-1])


def _level(value):
    return lambda t: (value + 0 * t, 0 * t)


def _hermite(t0, t1, v0, v1, m0, m1):
    def curve(t):
        h = t1 - t0
        s = (t - t0) / h
        value = (1 + 2 * s) * (1 - s) ** 2 * v0 + s**2 * (3 - 2 * s) * v1
        value = value + h * s * (1 - s) ** 2 * m0 + h * s**2 * (s - 1) * m1
        slope = 6 * s * (1 - s) * (v1 - v0) / h + (1 - s) * (1 - 3 * s) * m0 + s * (3 * s - 2) * m1
        return value, slope

    return curve


def by_channel(function, times, values):
    """`[B, C, ...]`, from a function of one channel's times and values."""
    values = values if values.ndim == 3 else values[:, None]
    times, values = torch.broadcast_tensors(times.reshape(len(times), -1, 1), values)
    samples = zip(times.permute(1, 2, 0), values.permute(1, 2, 0), strict=True)
    return torch.stack([torch.stack(list(map(function, *sample))) for sample in samples])


def at(times, values, kind, t):
    """`[B, C, 2]`: the value and the slope at one time."""

    def channel(times, values):
        curve = next(curve for start, end, curve in pieces(times, values, kind) if start <= t < end)
        return torch.stack(curve(times.new_tensor(t)))

    return by_channel(channel, times, values)


def driven(u, rate):
    """The field whose solution from zero is `response`."""
    return lambda t, y: u(t) + 0.3 * u.derivative(t) - rate * y


def response(times, values, kind, rate, start, end):
    """`[B, C]`."""
    low, high = sorted([start, end])

    def channel(times, values):
        total = 0
        for first, last, curve in pieces(times, values, kind):
            a, b = first.clamp(low, high), last.clamp(low, high)
            if a < b:
                t = a + (b - a) * (NODES + 1) / 2
                value, slope = curve(t)
                total = (
                    total + (b - a) / 2 * (WEIGHTS * (rate * (t - end)).exp() * (value + 0.3 * slope)).sum()
                )
        return total if end > start else -total

    return by_channel(channel, times, values)


def irregular(seed, samples=3, own_times=True, gaps=True):
    """Times between 0 and 3 and two channels. The first time is shared, and the last sample is short."""
    generator = torch.Generator().manual_seed(seed)
    times = (0.1 + torch.rand(6, samples, generator=generator, dtype=torch.float64)).cumsum(0) * 0.45
    times[0] = 0.04
    values = torch.randn(6, samples, 2, generator=generator, dtype=torch.float64)
    if gaps:
        values[[0, 2, 3, 5, 1], [0, 0, 0, 1, 1], [0, 1, 1, 0, 1]] = torch.nan
        times[4:, -1] = torch.nan
    return times if own_times else times[:, 0].clone(), values
