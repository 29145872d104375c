"""The members of a forecaster, and their separate forecasts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from odeflow.workflows.series.baselines import LABELS
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.members import Cells, Link, Member
from odeflow.workflows.series.mixed.links import SURE
from odeflow.workflows.series.mixed.member import FORMS
from odeflow.workflows.series.novelty import Experience

NAMES = FORMS | LABELS | {"latent": "a latent ODE", "simulator": "a neural ODE"}


@dataclass(frozen=True, eq=False)
class Forecasts:
    """What `M` members say of `N` cells. The cells are the last dimension of every array.

    Attributes:
        centre: `(M, N)`, on the scale of each member's link; `deviation` and `least_width` likewise.
        given: False where a member has no forecast.
        scatter: The least of the mixed models' standard deviations, in own units.
        familiar: From 0 to 1, how like training each cell is.
        widening: A factor on the band, for a cell that is not.
        floor: The least that the variable can be.
        informed: Whether the subject has been measured.
    """

    centre: np.ndarray
    deviation: np.ndarray
    least_width: np.ndarray
    given: np.ndarray
    variable: np.ndarray
    scatter: np.ndarray
    familiar: np.ndarray
    widening: np.ndarray
    floor: np.ndarray
    informed: np.ndarray

    def take(self, index: np.ndarray) -> "Forecasts":
        return Forecasts(*(getattr(self, field.name)[..., index] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence["Forecasts"]) -> "Forecasts":
        return cls(
            *(np.concatenate([getattr(part, field.name) for part in parts], -1) for field in fields(cls))
        )

    def by_variable(self) -> Iterator[tuple[int, np.ndarray, "Forecasts"]]:
        """Yields each variable, and the places and the forecasts of its cells."""
        for variable in np.unique(self.variable):
            index = np.flatnonzero(self.variable == variable)
            yield int(variable), index, self.take(index)

    def around(self, links: Sequence[Link], offsets: np.ndarray) -> np.ndarray:
        """One variable's values at `offsets` `(M, Q, N)` from the members' centres, in own units."""
        members = zip(links, self.centre, self.deviation, offsets, strict=True)
        return np.stack([link.around(*member) for link, *member in members])


@dataclass(frozen=True, eq=False)
class Pool:
    """
    Attributes:
        members: By their keys in `NAMES`.
        experience: `None` for a model that was stored before it was kept.
    """

    members: dict[str, Member]
    experience: Experience | None

    def links(self, variable: int) -> list[Link]:
        return [member.links[variable] for member in self.members.values()]

    def forecasts(self, history: Dataset, cells: Cells) -> Forecasts:
        normals = np.stack([member.normals(history, cells) for member in self.members.values()], 1)
        given = np.isfinite(normals).all(0)
        centre, deviation, least_width = np.where(given, normals, np.array([0.0, 1.0, 0.0])[:, None, None])
        ones = np.ones(len(cells.clock))
        floor = history.floors[cells.subject, cells.variable]
        informed = history.visits[cells.subject] > 0
        forecasts = Forecasts(
            centre, deviation, least_width, given, cells.variable, ones, ones, ones, floor, informed
        )
        if self.experience is None:
            return forecasts
        lower, upper, scatter = self._mixed_summary(forecasts)
        familiar, widening = self.experience.judge(history, cells, lower, upper)
        deviation = np.where(deviation > 0, deviation, scatter)
        return replace(forecasts, deviation=deviation, scatter=scatter, familiar=familiar, widening=widening)

    def _mixed_summary(self, forecasts: Forecasts) -> np.ndarray:
        """`(3, N)` in own units: what all mixed models are sure that a value is above, and below.

        The third is the scatter, which members with no deviation of their own borrow.
        """
        summary = np.empty((3, len(forecasts.variable)))
        is_mixed = np.array([name in FORMS for name in self.members])[:, None]
        for variable, index, own in forecasts.by_variable():
            offsets = np.array([-SURE, SURE, -1, 1])[:, None] * own.deviation[:, None]
            low, high, below, above = own.around(self.links(variable), offsets).swapaxes(0, 1)
            counted = own.given & is_mixed
            summary[0, index] = low.min(0, initial=1e30, where=counted)
            summary[1, index] = high.max(0, initial=-1e30, where=counted)
            summary[2, index] = np.clip(
                ((above - below) / 2).min(0, initial=1e30, where=counted), 1e-100, 1e30
            )
        return summary
