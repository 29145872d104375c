"""Large fields, on which a kernel may lose to PyTorch's own operations, and what "auto" picks for each.

python -m benchmarks.large [NAME...]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import odeflow
from benchmarks.contenders import workload
from benchmarks.idioms import Cloud, Flock, Graph, Plain, Regularised, mlp
from benchmarks.timing import in_turns
from odeflow.problem.tree import leaves_of


class Attention(Plain):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return torch.softmax(y @ y.mT / 4, -1) @ self.net(y) - y


class Bodies(Plain):
    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        gaps = y[:, None] - y
        return self.net((gaps / (gaps.square().sum(-1, keepdim=True) + 1) ** 1.5).sum(1))


def convolutions(channels: int, hidden: int) -> Plain:
    first, last = nn.Conv2d(channels, hidden, 3, padding=1), nn.Conv2d(hidden, channels, 3, padding=1)
    return Plain(nn.Sequential(first, nn.Tanh(), last))


FIELDS: dict[str, Callable[[], tuple[nn.Module, Any]]] = {
    "64-256-256-64, batch 256": lambda: (Plain(mlp(64, 256, 256, 64)), torch.randn(256, 64)),
    "64-256-256-64, batch 2": lambda: (Plain(mlp(64, 256, 256, 64)), torch.randn(2, 64)),
    "512-1024-512, batch 1": lambda: (Plain(mlp(512, 1024, 512)), torch.randn(1, 512)),
    "512-1024-1024-512, batch 64": lambda: (Plain(mlp(512, 1024, 1024, 512)), torch.randn(64, 512)),
    "784-256-784, batch 1,024": lambda: (Plain(mlp(784, 256, 784)), torch.randn(1024, 784)),
    "2-32-2, batch 100,000": lambda: (Plain(mlp(2, 32, 2)), torch.randn(100_000, 2)),
    "MNIST's field": lambda: (workload("conv", "cpu").field, workload("conv", "cpu").y0),
    "16 grids of 32×32": lambda: (convolutions(4, 16), torch.randn(16, 4, 32, 32)),
    "4 grids of 32×32": lambda: (convolutions(1, 8), torch.randn(4, 1, 32, 32)),
    "1 grid of 64×64": lambda: (convolutions(2, 16), torch.randn(1, 2, 64, 64)),
    "2 grids of 64×64": lambda: (convolutions(2, 16), torch.randn(2, 2, 64, 64)),
    "a graph of 200 nodes": lambda: (Graph(200, 32), torch.randn(200, 32)),
    "a graph of 2,000 nodes": lambda: (Graph(2000, 16), torch.randn(2000, 16)),
    "a mean over 4,096 rows": lambda: (Flock(mlp(8, 64, 8)), torch.randn(4096, 8)),
    "a 0-d member, batch 512": lambda: (
        Regularised(mlp(2, 64, 64, 2)),
        (torch.randn(512, 2), torch.zeros(())),
    ),
    "attention over 64 points": lambda: (Attention(mlp(16, 16)), torch.randn(4, 64, 16)),
    "200 bodies": lambda: (Bodies(mlp(3, 3)), torch.randn(200, 3)),
    "16 clouds of 2,048 points": lambda: (Cloud(16), torch.randn(16, 2048, 3)),
}


def solved(field: nn.Module, y0: Any, backend: str, differentiates: bool) -> str:
    with torch.set_grad_enabled(differentiates):
        solution = odeflow.solve(field, y0, [0, 1], backend=backend, rtol=1e-3, atol=1e-3)
    if differentiates:
        leaves_of(solution.ys)[0].square().mean().backward()
    return solution.backend


def main() -> None:
    print('| Field | `"auto"` takes | Eager, ms | How many times as fast native is |')
    print("| --- " * 4 + "|")
    for name in sys.argv[1:] or FIELDS:
        torch.manual_seed(0)
        run = partial(solved, *FIELDS[name]())
        seconds = []
        for differentiates in (False, True):
            calls = [partial(run, backend, differentiates) for backend in ("eager", "native")]
            seconds.append(in_turns(calls, 3))  # The median leaves out each one's first call.
        times = " / ".join(f"{1e3 * eager:.3g}" for eager, _ in seconds)
        ratios = " / ".join(f"{eager / native:.2f}" for eager, native in seconds)
        print(f"| {name} | {run('auto', False)} | {times} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
