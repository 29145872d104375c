"""New series, drawn from a fitted model."""

import numpy as np
import pandas as pd

from odeflow.workflows.series.bands import Blend
from odeflow.workflows.series.columns import Columns
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.dosing import DOSE_COLUMNS
from odeflow.workflows.series.latent import LatentMember
from odeflow.workflows.series.mixed.member import MixedMember
from odeflow.workflows.series.pool import Pool
from odeflow.workflows.series.records import Records
from odeflow.workflows.series.scaling import Scaling

_CELLS = 500_000


def average_subject(columns: Columns, scaling: Scaling) -> Dataset:
    """One of whom nothing is known, and who gets no dose."""

    def empty(*names: str) -> pd.DataFrame:
        return pd.DataFrame(0, index=range(0), columns=list(names))

    observations = empty("subject", "time", "variable", "value", "censored", "before").astype(
        {"before": bool}
    )
    inputs = empty("subject", "input", "time", "value")
    covariates = pd.DataFrame(np.nan, index=[0], columns=list(columns.covariates))
    records = Records(["average"], observations, empty(*DOSE_COLUMNS), inputs, covariates, np.full(1, np.nan))
    return Dataset(records, columns, scaling)


def draw_series(pool: Pool, blend: Blend, like: Dataset, n: int, clock: np.ndarray, seed: int) -> np.ndarray:
    """Draws `(n, T, V)`, each variable from its weightiest member that can draw.

    Doses go to the model that adds them up. Only the latent ODE draws its variables together.
    """
    subject = np.arange(n) % len(like)
    members = list(pool.members.values())
    can_draw = [isinstance(member, LatentMember | MixedMember) for member in members]
    near, far = blend.weights
    chosen = ((far if like.columns.dose else near + far / 100) * can_draw).argmax(1)
    drawn = np.empty((n, len(clock), len(chosen)))
    random = np.random.default_rng(seed)
    for k in np.unique(chosen):
        member = members[k]
        if isinstance(member, LatentMember):
            drawn[..., chosen == k] = member.draw(like, subject, clock, seed)[..., chosen == k]
        elif isinstance(member, MixedMember):
            for rows in np.array_split(np.arange(n), min(n * len(clock) ** 2 // _CELLS + 1, n)):
                for variable in np.flatnonzero(chosen == k).tolist():
                    drawn[rows, :, variable] = member.draw(like, variable, subject[rows], clock, random)
    return np.maximum(drawn, like.floors[subject, None])
