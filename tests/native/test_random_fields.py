"""Seeded random fields, on native and on eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.native.compare import agree, randn

ACTIVATIONS = [torch.tanh, torch.sigmoid, torch.sin, F.softplus, F.silu, F.elu, F.gelu]


class RandomField:
    """A chain of layers, each of which reads earlier ones. Widths are often the batch size, to confuse."""

    def __init__(self, rng, rows, width, dtype):
        self.rng, self.rows, self.dtype = rng, rows, dtype
        self.tensors, self.layers, widths = [], [], [width]
        kinds = [self.linear, self.linear, self.gate, self.timed, self.own, self.window, self.normalise]
        for _ in range(rng.randint(4, 8)):
            source = rng.randrange(max(0, len(widths) - 2), len(widths))
            layer, size = rng.choice(kinds)(widths[source])
            self.layers.append((source, layer))
            widths.append(size)
        self.last = self.tensor(sum(widths), width)

    def tensor(self, *shape):
        self.tensors.append((torch.randn(shape, dtype=self.dtype) / shape[0] ** 0.5).requires_grad_())
        return self.tensors[-1]

    def linear(self, width):
        size = self.rng.choice([1, 3, self.rows, 18, 33])
        weight, bias, activation = self.tensor(width, size), self.tensor(size), self.rng.choice(ACTIVATIONS)
        return lambda t, x: activation(x @ weight + bias), size

    def gate(self, width):
        rate = self.tensor(width)
        return lambda t, x: x * torch.sigmoid(F.softplus(rate) * t) + x.sum(1, keepdim=True).cos(), width

    def timed(self, width):
        return lambda t, x: torch.cat([x, torch.ones_like(x[:, :1]) * t], 1), width + 1

    def own(self, width):
        shift, frequency = self.tensor(self.rows, width), self.tensor(self.rows, 1)
        return lambda t, x: (x + shift.exp()).tanh() * torch.sin(frequency * t), width

    def window(self, width):
        first = self.rng.randrange(width)
        return lambda t, x: x[:, first:] * x.flip(1)[:, first:], width - first

    def normalise(self, width):
        return lambda t, x: x.softmax(1) + F.layer_norm(x, [width], eps=0.1), width

    def __call__(self, t, y):
        values = [y]
        for source, layer in self.layers:
            values.append(layer(t, values[source]))
        return (torch.cat(values, 1) @ self.last).tanh()


@pytest.mark.parametrize("seed", range(10))
def test_a_random_field(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, rows = rng.choice([torch.float64, torch.float64, torch.float32]), rng.choice([1, 2, 5, 17, 40])
    width = rng.choice([1, 2, 5, 17])
    field, y0 = RandomField(rng, rows, width, dtype), randn(rows, width, dtype=dtype)
    t = torch.rand(4, rows, dtype=dtype).sort(0, descending=rng.random() < 0.5).values
    t = (t if rng.random() < 0.5 else t[:, 0].clone()).requires_grad_()
    method, tolerance = rng.choice(["tsit5", "dopri5", "bosh3"]), 1e-10 if dtype == torch.float64 else 1e-4
    agree(field, y0, t, [t, *field.tensors], tolerance, method=method, step_size=0.15)
    # Rounding may flip a decision, so adaptive solves agree only to their tolerance.
    accuracy = 1e-9 if dtype == torch.float64 and method != "bosh3" else 1e-6
    agree(field, y0, t, [t, *field.tensors], 2e3 * accuracy, method=method, rtol=accuracy, atol=accuracy)
