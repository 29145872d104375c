"""Recovers the three rates of Robertson's stiff reaction from noisy concentrations, by gradient descent.

python examples/robertson_rates.py
"""

import argparse

import torch

import odeflow

TRUE_RATES = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64)
TIMES = torch.cat([torch.zeros(1), torch.logspace(-3, 2, 16)]).double()


def reaction(t, y, rates):
    (a, b, c), (k1, k2, k3) = y.unbind(-1), rates
    lost, made = k1 * a - k3 * b * c, k2 * b * b
    return torch.stack([-lost, lost - made, made], -1)


def log_concentrations(rates, rtol):
    """Logarithms, since the second species is 10⁵ times as rare as the first."""
    y0 = torch.tensor([[1.0, 0, 0]], dtype=torch.float64)
    solution = odeflow.solve(reaction, y0, TIMES, args=(rates,), method="rodas5", rtol=rtol, atol=1e-6 * rtol)
    return solution.ys[1:].log()


def fit(steps):
    torch.manual_seed(0)
    clean = log_concentrations(TRUE_RATES, 1e-6)
    observed = clean + 0.01 * torch.randn_like(clean)
    log_rates = (TRUE_RATES * torch.tensor([5, 0.1, 0.2])).log().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [log_rates], max_iter=steps, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def loss():
        optimizer.zero_grad()
        error = (log_concentrations(log_rates.exp(), 1e-3) - observed).square().mean()
        error.backward()
        print(f"loss {error.item():.2e} at", *(f"{rate:10.4g}" for rate in log_rates.exp().tolist()))
        return error

    optimizer.step(loss)
    return log_rates.detach().exp()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, help="the most steps of L-BFGS")
    for found, true in zip(fit(parser.parse_args().steps).tolist(), TRUE_RATES.tolist(), strict=True):
        print(f"found {found:.4g}, true {true:.4g} ({found / true - 1:+.1%})")
