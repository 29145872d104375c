"""The two stages that follow the normaliser: the flow, and then the mixtures that feed it."""

import torch
from torch import Tensor

from odeflow.control.controller import Controller
from odeflow.nn.flows.cnf import CNF
from odeflow.nn.flows.losses import likelihood_loss
from odeflow.workflows.density.mixture import Mixture, best_shares, blend, fit_mixture
from odeflow.workflows.density.model import Density
from odeflow.workflows.density.split import Split
from odeflow.workflows.training.checkpoints import Progress, copy_weights
from odeflow.workflows.training.loop import Minibatch, Plan, ResumeFile, seeded, train
from odeflow.workflows.training.soap import Soap

ENTRIES = (1.0, 0.5, 0.0)
_MIXTURE_ROWS = 24_000
_WORTH_COMPILING = 100  # Steps of training.
_DECAY = 0.02
_MOST_SOLVER_STEPS = 40


def train_flow(
    model: Density, split: Split, plan: Plan, checkpoint: ResumeFile | None, untrained_score: float
) -> Progress:
    """Maximises the exact likelihood. The field stays zero unless it beats the `untrained_score`."""
    flow = _for_training(model.flow, plan)
    device = next(flow.parameters()).device
    normalized = torch.from_numpy(model.normalizer.forward(split.pool)[0]).float()

    def loss(batch: Minibatch) -> Tensor:
        return finite_losses(flow, normalized[batch.rows].to(device))

    untrained = copy_weights(flow)
    progress = train(
        flow,
        loss,
        len(normalized),
        plan,
        validate=lambda: split.score(model),
        optimizer=Soap(flow.parameters(), decay=_DECAY),
        checkpoint=checkpoint,
    )
    if progress.best_score is None or progress.best_score > untrained_score:
        flow.load_state_dict(untrained)
        progress.best_step = 0
    return progress


def finite_losses(flow: CNF, rows: Tensor) -> Tensor:
    """The negative log-likelihoods of the rows whose solve did not fail."""
    losses = likelihood_loss(flow, rows)
    return losses[losses.isfinite()]


def _for_training(flow: CNF, plan: Plan) -> CNF:
    """The same field under a looser solver.

    Where a column follows from others, likelihood rewards an ever stiffer field. So a row that needs too many
    steps fails and is left out of its batch, which bounds the time.
    """
    return CNF(
        flow.field,
        flow.event_shape,
        per_sample=True,
        rtol=1e-3,
        atol=1e-3,
        controller=Controller(check_gradient=False),
        max_steps=_MOST_SOLVER_STEPS,
        on_failure="status",
        backend="auto" if plan.steps >= _WORTH_COMPILING else "eager",
    )


def feed_mixtures(model: Density, split: Split, seed: int) -> float:
    """Fits a mixture to the rows as they lie at each of the `ENTRIES`, and blends these.

    The one at t = 1 is the best density without the flow, so the blend starts from that. The flow straightens
    curves but blurs clusters, so the others err elsewhere, and a mean of them all errs less than any one.

    Returns the validation score of the one at t = 1.
    """
    points, _ = model.carried_back(split.once[:_MIXTURE_ROWS], ENTRIES)
    held_out, log_det = model.carried_back(split.held_out, ENTRIES)
    with seeded(seed):
        members = list(map(fit_mixture, points, held_out))
    log_probs = torch.stack(list(map(Mixture.log_prob, members, held_out))) + log_det
    model.base = blend(members, best_shares(log_probs))
    model.entries = torch.tensor(ENTRIES).repeat_interleave(torch.tensor([len(m.centres) for m in members]))
    return -float(log_probs[0].mean())
