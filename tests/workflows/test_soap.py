import pytest
import torch

from odeflow.workflows.training.loop import Plan, one_cycle, seeded, train
from odeflow.workflows.training.soap import Soap


def distance_after(optimizer, shape):
    """Regresses on inputs that vary thirty times more in some directions, none of them an axis."""
    with seeded(0):
        target = torch.randn(shape)
        mixer = (
            torch.logspace(0, -1.5, shape[1])[:, None] * torch.linalg.qr(torch.randn(shape[1], shape[1])).Q
        )
    model = torch.nn.ParameterList([torch.zeros(shape)])

    def loss(batch):
        inputs = torch.einsum("nb...,bc->nc...", batch.randn(*shape[1:]), mixer)
        return (inputs.flatten(1) @ (model[0] - target).flatten(1).T).square()

    plan = Plan(800, 32, learning_rate=0.1, schedule=one_cycle(800), label=None)
    train(model, loss, 32, plan, optimizer=optimizer(model.parameters()))
    return ((model[0] - target).norm() / target.norm()).item()


@pytest.mark.parametrize("shape", [(6, 4), (5, 3, 2, 2)])
def test_it_comes_far_closer_to_an_ill_conditioned_minimum_than_adam(shape):
    assert distance_after(Soap, shape) < distance_after(torch.optim.Adam, shape) / 5


def test_a_vector_takes_adams_steps_and_only_matrices_decay():
    vector, reference, matrix = (torch.ones(shape, requires_grad=True) for shape in (3, 3, (2, 2)))
    optimizers = [Soap([vector, matrix], 0.1, decay=0.5), torch.optim.Adam([reference], 0.1, (0.9, 0.99))]
    for step in range(12):
        vector.grad = reference.grad = (torch.arange(3.0) + step).sin()
        matrix.grad = torch.zeros(2, 2)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(vector, reference)
    torch.testing.assert_close(matrix, torch.full((2, 2), 0.95**12))


@pytest.mark.parametrize("steps", [1, 5, 2000])
def test_one_cycle_peaks_at_one_and_wastes_no_step(steps):
    rates = list(map(one_cycle(steps), range(steps)))
    assert max(rates) == 1 and min(rates) > 0
    assert rates.index(1) == min(100, steps // 10)
