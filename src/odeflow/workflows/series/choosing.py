"""Chooses the members' weights and the bands' widths from held-out forecasts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from odeflow.workflows.series import bands
from odeflow.workflows.series.bands import Blend
from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.holdout import Split
from odeflow.workflows.series.members import NORMAL_WIDTH, Cells, Link
from odeflow.workflows.series.mixed.fitting import DOSED_FORMS
from odeflow.workflows.series.mixed.member import FORMS, MixedMember
from odeflow.workflows.series.pool import Forecasts, Pool

COVERAGE = 0.9
_PRIOR_ERRORS = 60  # a variable's own width counts for half once it has this many errors
_PRIOR_UNITS = 4  # the measured widths count for half against the nominal one with this many subjects
_RIDGE = 6.0  # subjects' worth of belief that the members' errors are independent
_LEAST_WEIGHT = 0.03
_CLEARLY_WORSE = 1.5  # a ratio of squared errors
_HOPELESS = 3.0  # likewise
_NO_DRUG = 0.25  # in log-likelihood, for each value
_STRAIGHT = 0.02  # a bend that hardly counts
_LADDER = np.array([-8, -4, -3, -2.3, -NORMAL_WIDTH, -1, 0, 1, NORMAL_WIDTH, 2.3, 3, 4, 8])


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Held-out forecasts and what came of them.

    Attributes:
        frame: For each cell its trial, whether that is reported, its observation, group, unit and censoring,
            and its value with typos drawn in.
        misses: Each member's mean less the value, `(M, N)`.
        surprises: −log of its density there.
    """

    forecasts: Forecasts
    frame: pd.DataFrame
    misses: np.ndarray
    surprises: np.ndarray

    @classmethod
    def of(cls, data: Dataset, split: Split, pools: list[Pool]) -> "Outcomes":
        """Runs the trials, each with the pool of its fold."""
        parts = []
        for trial in split.trials:
            history = data.part(observations=data.records.observations.iloc[trial.known])
            cells = Cells(data.subject, data.time, data.variable).take(trial.targets)
            parts.append(pools[trial.fold].forecasts(history, cells))
        forecasts = Forecasts.joined(parts)
        index = np.concatenate([trial.targets for trial in split.trials])
        frame = pd.DataFrame({"observation": index, "group": split.group[index], "unit": split.unit[index]})
        frame["trial"] = np.repeat(np.arange(len(parts)), [len(trial.targets) for trial in split.trials])
        frame["reported"] = np.array([trial.reported for trial in split.trials])[frame.trial]
        frame["censored"] = side = data.censored[index]
        value = np.empty(len(index))
        misses, surprises = np.empty((2, *forecasts.centre.shape))
        for variable, places, own in forecasts.by_variable():
            links = pools[0].links(variable)
            value[places] = data.in_own_units(variable, index[places])
            misses[:, places] = beyond(
                bands.means(own, links, NORMAL_WIDTH * own.deviation), value[places], side[places]
            )
            surprises[:, places] = _surprises(own, links, value[places])
        return cls(forecasts, frame.assign(value=value), misses, surprises)

    def take(self, index: np.ndarray) -> "Outcomes":
        frame = self.frame.iloc[index].reset_index(drop=True)
        return Outcomes(self.forecasts.take(index), frame, self.misses[:, index], self.surprises[:, index])


def beyond(forecast: np.ndarray, value: np.ndarray, side: np.ndarray) -> np.ndarray:
    """A censored value stands for all that lies beyond its limit, so a forecast out there has no error."""
    return np.where(side * (forecast - value) > 0, 0, forecast - value)


def _surprises(forecasts: Forecasts, links: list[Link], value: np.ndarray) -> np.ndarray:
    step = 1e-3 * forecasts.scatter
    x, above = np.array([link.forward(np.stack([value, value + step])) for link in links]).swapaxes(0, 1)
    z = (x - forecasts.centre) / forecasts.deviation
    # Student's t, so that no single value decides.
    return 4.5 * np.log1p(z**2 / 8) + np.log(forecasts.deviation / np.maximum(above - x, 1e-300))


def choose(pool: Pool, outcomes: Outcomes | None, variables: int) -> Blend:
    """A variable with no outcomes gets the mean of its mixed models, and the common width."""
    names = list(pool.members)
    weights = np.stack([_untried(pool, variable) for variable in range(variables)], 1)
    if outcomes is None:
        return Blend(weights, np.full((2, variables), NORMAL_WIDTH))
    forecasts = outcomes.forecasts
    errors = np.empty(len(forecasts.variable))
    for variable, index, own in forecasts.by_variable():
        tried = outcomes.take(index[own.informed] if own.informed.any() else index)
        if (tried.forecasts.given.mean(1) > 0.5)[[name in FORMS.keys() - {"drug"} for name in names]].any():
            weights[:, variable] = _weights(tried, pool, variable)
        shares = bands.shares(weights[:, variable], own, names)
        errors[index] = _standard_errors(
            own, pool.links(variable), shares, outcomes.frame.value.to_numpy()[index]
        )
    errors = _uncensored(errors, outcomes.frame.censored.to_numpy())
    units = outcomes.frame.unit.nunique()
    kinds = (forecasts.informed, ~forecasts.informed)
    return Blend(
        weights, np.stack([calibrate(errors[k], forecasts.variable[k], variables, units) for k in kinds])
    )


def _untried(pool: Pool, variable: int) -> np.ndarray:
    """Both rows of weights, where nothing was held out."""
    fitted = {
        name
        for name, member in pool.members.items()
        if isinstance(member, MixedMember) and member.knows(variable)
    }
    trusted = fitted & {"drug"} or fitted & {"effect"} or fitted or set(pool.members)
    return np.tile([(name in trusted) / len(trusted) for name in pool.members], (2, 1))


def _weights(outcomes: Outcomes, pool: Pool, variable: int) -> np.ndarray:
    """Where all is familiar, the weights that stack the members best. Elsewhere, mixed models alone."""
    names = np.array(list(pool.members))
    given = outcomes.forecasts.given
    usable = _compatible(names, given.mean(1) > 0.5, outcomes.surprises.mean(1))
    misses = np.where(given, outcomes.misses, np.average(outcomes.misses, 0, given + 1e-300))
    # Halfway between absolute and relative errors, or a few large values would choose for all.
    misses /= np.sqrt(outcomes.forecasts.scatter)
    squares = (misses**2).mean(1)
    near = stacked(misses, _near_the_best(squares, usable, _HOPELESS), _RIDGE / outcomes.frame.unit.nunique())
    dosed = usable & np.isin(names, DOSED_FORMS)
    reaching = _near_the_best(
        squares, dosed if dosed.any() else usable & np.isin(names, [*FORMS]), _CLEARLY_WORSE
    )
    # A curve that goes straight on within the records is likelier to do so beyond them.
    bends = np.array(
        [member.bend(variable) if isinstance(member, MixedMember) else 0 for member in pool.members.values()]
    )
    return np.stack([_rounded(near), _rounded(reaching / (bends**2 + _STRAIGHT**2))])


def _compatible(names: np.ndarray, usable: np.ndarray, surprises: np.ndarray) -> np.ndarray:
    """A variable is a drug unless an effect explains it much better. Then no other mixed model has a say."""
    drug = usable & (names == "drug")
    if drug.any() and surprises[drug] < surprises[names == "effect"] + _NO_DRUG:
        return drug | (usable & ~np.isin(names, [*FORMS]))
    return usable & ~drug


def _near_the_best(squares: np.ndarray, usable: np.ndarray, factor: float) -> np.ndarray:
    return usable & (squares <= factor * squares[usable].min())


def stacked(misses: np.ndarray, usable: np.ndarray, ridge: float) -> np.ndarray:
    """The weights, none negative, whose mean of the `misses` `(M, N)` is least. `ridge` spreads them."""
    products = misses @ misses.T
    products += np.diag(ridge * np.diag(products) + 1e-100)
    scale = np.sqrt(np.diag(products))
    usable = usable.copy()
    while True:
        weights = np.zeros(len(usable))
        system = (products / np.outer(scale, scale))[np.ix_(usable, usable)]
        weights[usable] = np.linalg.solve(system, 1 / scale[usable]) / scale[usable]
        if weights.min() >= 0:
            return weights / weights.sum()
        usable[np.argmin(weights * scale)] = False


def _rounded(weights: np.ndarray) -> np.ndarray:
    """A small weight adds nothing but the risk of a member that runs away."""
    weights = weights * (weights >= _LEAST_WEIGHT * weights.sum())
    return weights / weights.sum()


def _standard_errors(
    forecasts: Forecasts, links: list[Link], shares: np.ndarray, value: np.ndarray
) -> np.ndarray:
    """The signed half-width, in standard deviations, at which each band would just reach its value."""
    offsets = _LADDER[:, None] * (forecasts.deviation * forecasts.widening)[:, None]
    rungs = (shares[:, None] * forecasts.around(links, offsets)).sum(0)
    climbed = np.clip((value - rungs[:-1]) / np.maximum(np.diff(rungs, axis=0), 1e-200), 0, 1)
    return _LADDER[0] + np.diff(_LADDER) @ climbed


def _uncensored(errors: np.ndarray, side: np.ndarray) -> np.ndarray:
    """A censored value's error is drawn from the part of the normal beyond its limit."""
    limited = side != 0
    inside = torch.tensor(-side[limited] * errors[limited])
    share = torch.tensor(1 - np.random.default_rng(0).random(len(inside)))
    errors[limited] = -side[limited] * torch.special.ndtri(share * torch.special.ndtr(inside)).numpy()
    return errors


def calibrate(errors: np.ndarray, variable: np.ndarray, variables: int, units: int) -> np.ndarray:
    """Returns each variable's half-width, from errors in standard deviations that `units` subjects made.

    It is the split-conformal quantile of the variable's own errors, drawn toward that of all errors. With few
    subjects it is drawn toward the normal's too, and then widened about as Student's t is.
    """
    widths = np.full(variables, NORMAL_WIDTH)
    if len(errors):
        common = _quantile(errors)
        widths[:] = common
        for k in np.unique(variable):
            own = errors[variable == k]
            widths[k] += (_quantile(own) - common) * len(own) / (len(own) + _PRIOR_ERRORS)
    return (units * widths + _PRIOR_UNITS * NORMAL_WIDTH) / (units + _PRIOR_UNITS) * (1 + 0.5 / max(units, 1))


def _quantile(errors: np.ndarray) -> float:
    return float(np.quantile(np.abs(errors), min(COVERAGE * (1 + 1 / len(errors)), 1)))
