"""Encoders that read a series from its last row to its first, and summarise it at time 0."""

from typing import Any

import torch
from torch import Tensor, nn

from odeflow.nn.latent.batch import SeriesBatch
from odeflow.nn.latent.dynamics import PerceptronField
from odeflow.solve import solve

_INPUT_LIMIT = 6.0  # in standard deviations: an outlier must not saturate the network


def input_width(features: int) -> int:
    return 2 * features + 3


def backward_rows(series: SeriesBatch, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Lines up the rows that hold a `seen` value, last first, with the padding after them.

    Returns:
        Inputs `(N, B, 2V + 3)`: values, their mask, the time, the gap and the dose so far; the times
        `(N, B)`; and the number of real rows in each series.
    """
    used = seen.any(-1).flip(0)
    lengths = used.sum(0)
    order = len(used) - 1 - (~used).byte().argsort(dim=0, stable=True)[: max(int(lengths.max()), 1)]
    columns = torch.arange(used.shape[1], device=used.device)
    times = series.times[order, columns]
    mask = seen[order, columns]
    values = torch.where(mask, series.values[order, columns], 0).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)
    gaps = -times.diff(dim=0, prepend=times[:1])
    extras = torch.stack([times, gaps, series.dose_so_far()[order, columns].asinh()], -1)
    return torch.cat([values, mask, extras.to(values)], -1), times, lengths


class RNNEncoder(nn.Module):
    """The paper's encoder: a recurrent network, here a GRU that is told each row's time."""

    def __init__(self, features: int, hidden: int):
        super().__init__()
        self.rnn = nn.GRU(input_width(features), hidden)

    def forward(self, series: SeriesBatch, seen: Tensor) -> Tensor:
        inputs, _, lengths = backward_rows(series, seen)
        states, _ = self.rnn(inputs)
        last = states[(lengths - 1).clamp(min=0), torch.arange(len(lengths), device=lengths.device)]
        return last * (lengths > 0)[:, None]


class ODERNNEncoder(nn.Module):
    """The ODE-RNN of Rubanova, Chen and Duvenaud (2019): between rows the GRU's state follows an ODE."""

    def __init__(self, features: int, hidden: int, options: dict[str, Any]):
        super().__init__()
        self.cell = nn.GRUCell(input_width(features), hidden)
        self.drift = PerceptronField(hidden, hidden)
        self.options = options

    def forward(self, series: SeriesBatch, seen: Tensor) -> Tensor:
        inputs, times, lengths = backward_rows(series, seen)
        real = torch.arange(len(inputs), device=lengths.device)[:, None] < lengths
        # After its last real row a series drifts to time 0, and waits there for the longer ones.
        times = torch.cat([times * real, torch.zeros_like(times[:1])])
        state = inputs.new_zeros(len(lengths), self.cell.hidden_size)
        for k, row in enumerate(inputs):
            state = torch.where(real[k, :, None], self.cell(row, state), state)
            state = solve(self.drift, state, times[k : k + 2], **self.options).ys[-1]
        return state
