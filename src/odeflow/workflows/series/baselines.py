"""What an analyst would try in five minutes, and a model has to beat.

Each function forecasts one variable in its own units. Its frames have the columns subject, time and value,
and are sorted by the first two.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from odeflow.workflows.series.cycles import find_periods, usual_gap

LABELS = {
    "last_value": "the last value",
    "mean_curve": "the mean curve",
    "shifted_curve": "the shifted mean curve",
    "scaled_curve": "the scaled mean curve",
    "mixed_model": "a linear mixed model",
    "seasonal_mean": "the seasonal mean",
    "autoregression": "an autoregression",
}
_MAX_BINS = 40
_MOST_SUBJECTS = 500
_MOST_COVARIATES = 30
_EM_STEPS = 100
_MOST_LAGS = 60
_MOST_SLOTS = 20_000


def mean_curve(times: np.ndarray, values: np.ndarray, subjects: int, at: np.ndarray) -> np.ndarray:
    """Interpolates between the means of equally full bins of time, which never split a repeated time."""
    return np.interp(at, *_bins(times, values, subjects))


def _bins(times: np.ndarray, values: np.ndarray, subjects: int) -> tuple[np.ndarray, np.ndarray]:
    bins = int(np.clip(len(times) // np.clip(subjects, 2, 10), 1, _MAX_BINS))
    _, inverse, counts = np.unique(times, return_inverse=True, return_counts=True)
    middle_rank = np.cumsum(counts) - counts / 2
    _, label = np.unique((middle_rank * bins / len(times)).astype(int), return_inverse=True)
    label = label[inverse]
    sizes = np.bincount(label)
    return np.bincount(label, times) / sizes, np.bincount(label, values) / sizes


@dataclass(frozen=True)
class Population:
    """The baselines for new subjects. Wherever `covariates` are given, they have a row for every subject.

    The linear mixed model has a random level and slope. Its fixed effects are those two, the mean curve and
    the covariates.

    Attributes:
        curve: The times and the values of the mean curve.
        moments: The mean and the standard deviation of the times, and of the values.
        fixed: The fixed effects, for standardised times and values.
        spread: The covariance of the random effects, and `noise` the residual variance.
    """

    curve: list[list[float]]
    moments: list[list[float]]
    fixed: list[float]
    spread: list[list[float]]
    noise: float

    @classmethod
    def fit(cls, training: pd.DataFrame, covariates: np.ndarray) -> "Population":
        """Maximum likelihood: least squares in turn with EM for the variances (Laird and Ware 1982)."""
        time, value = training.time.to_numpy(float), training.value.to_numpy(float)
        curve = [points.tolist() for points in _bins(time, value, training.subject.nunique())]
        moments = [[float(x.mean()), float(x.std()) or 1.0] for x in (time, value)]
        model = cls(curve, moments, [], [[0.3, 0], [0, 0.3]], 0.3)
        subject = pd.factorize(training.subject)[0]
        some = subject < _MOST_SUBJECTS
        rows, sums = model._sums(training[some], covariates, subject[some], subject[some].max() + 1)
        products = rows.T @ rows
        for _ in range(_EM_STEPS):
            model = model._improved(products, sums, len(rows))
        return model

    def _improved(self, products: np.ndarray, sums: np.ndarray, count: int) -> "Population":
        shrunk = np.linalg.solve(sums[..., :2] + self.noise * np.linalg.inv(self.spread), sums)
        left = products - np.tensordot(sums, shrunk, ((0, 1), (0, 1)))
        fixed = np.linalg.lstsq(left[:-1, :-1], left[:-1, -1], rcond=1e-10)[0]
        mean, covariance = replace(self, fixed=fixed.tolist())._random_effects(sums)
        second = covariance + mean[:, :, None] * mean[:, None]
        weights = np.append(-fixed, 1)
        squares = weights @ products @ weights - 2 * np.sum(mean * (sums @ weights))
        noise = max(float(squares + np.sum(second * sums[..., :2])) / count, 1e-8)
        return replace(
            self, fixed=fixed.tolist(), spread=(second.mean(0) + 1e-8 * np.eye(2)).tolist(), noise=noise
        )

    def forecast(
        self, history: pd.DataFrame, targets: pd.DataFrame, covariates: np.ndarray
    ) -> dict[str, np.ndarray]:
        """A subject whose variable was not yet measured gets the mean curve."""
        curve = self._mean(targets)
        latest = history.drop_duplicates("subject", keep="last").set_index("subject").reindex(targets.subject)
        last = latest.value.to_numpy()
        then = self._mean(latest)
        shifted = curve + last - then
        scaled = np.where(then * last > 0, curve * last / np.where(then == 0, 1, then), shifted)
        forecasts = {
            "last_value": last,
            "mean_curve": curve,
            "shifted_curve": shifted,
            "scaled_curve": scaled,
        }
        forecasts = {name: np.where(np.isnan(last), curve, forecast) for name, forecast in forecasts.items()}
        return forecasts | {"mixed_model": self._mixed(history, targets, covariates)}

    def _mean(self, frame: pd.DataFrame) -> np.ndarray:
        return np.interp(frame.time.to_numpy(float), self.curve[0], self.curve[1])

    def _columns(self, frame: pd.DataFrame, covariates: np.ndarray) -> np.ndarray:
        (start, span), (level, scale) = self.moments
        line = [
            np.ones(len(frame)),
            (frame.time.to_numpy(float) - start) / span,
            (self._mean(frame) - level) / scale,
        ]
        return np.column_stack([*line, covariates[frame.subject, :_MOST_COVARIATES]])

    def _sums(
        self, frame: pd.DataFrame, covariates: np.ndarray, subject: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The fixed effects beside the value, and each subject's products of the random effects with them."""
        level, scale = self.moments[1]
        rows = np.column_stack([self._columns(frame, covariates), (frame.value.to_numpy() - level) / scale])
        sums = [[np.bincount(subject, rows[:, k] * column, count) for column in rows.T] for k in range(2)]
        return rows, np.moveaxis(np.array(sums, float), -1, 0)

    def _random_effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their posterior mean and covariance."""
        covariance = np.linalg.inv(sums[..., :2] / self.noise + np.linalg.inv(self.spread))
        residuals = sums[..., -1:] - sums[..., :-1] @ np.array(self.fixed)[:, None]
        return (covariance @ residuals)[..., 0] / self.noise, covariance

    def _mixed(self, history: pd.DataFrame, targets: pd.DataFrame, covariates: np.ndarray) -> np.ndarray:
        subject, names = pd.factorize(pd.concat([history.subject, targets.subject]))
        own = self._random_effects(self._sums(history, covariates, subject[: len(history)], len(names))[1])[0]
        columns = self._columns(targets, covariates)
        level, scale = self.moments[1]
        return level + scale * (columns @ self.fixed + (columns[:, :2] * own[subject[len(history) :]]).sum(1))


def alone(history: pd.DataFrame, targets: pd.DataFrame) -> dict[str, np.ndarray]:
    """The baselines for the later times of a single series."""
    time, value, at = history.time.to_numpy(), history.value.to_numpy(), targets.time.to_numpy()
    gap = usual_gap(np.zeros(len(time)), time)
    period = next(iter(find_periods(np.zeros(len(time)), time, value)), gap)
    return {
        "last_value": np.full(len(at), value[-1]),
        "seasonal_mean": seasonal_mean(time, value, period, gap, at),
        "autoregression": autoregression(time, value, period, gap, at),
    }


def seasonal_mean(
    time: np.ndarray, value: np.ndarray, period: float, gap: float, at: np.ndarray
) -> np.ndarray:
    """The mean of the values at each phase of the cycle."""
    phases = int(np.clip(round(period / gap), 1, _MOST_LAGS))
    phase = np.rint((time - time[0]) / period * phases) % phases
    means = pd.Series(value).groupby(phase).mean()
    return np.interp((at - time[0]) / period * phases, means.index, means.to_numpy(), period=phases)


def autoregression(
    time: np.ndarray, value: np.ndarray, period: float, gap: float, at: np.ndarray
) -> np.ndarray:
    """Least squares on evenly spaced values. AIC chooses the order, and whether there is a linear trend."""
    gap = max(gap, (at.max() - time[0]) / _MOST_SLOTS)
    y = np.interp(time[-1] - gap * np.arange(round((time[-1] - time[0]) / gap), -1, -1), time, value)
    ahead = int(np.ceil((at.max() - time[-1]) / gap))
    most = int(min(max(10 * np.log10(len(y)), 2 * period / gap + 1), _MOST_LAGS, len(y) // 4))
    lagged = np.lib.stride_tricks.sliding_window_view(y - y.mean(), most + 1)[:, ::-1]
    columns = np.column_stack([np.ones(len(lagged)), np.arange(-len(lagged), 0) / len(y), lagged[:, 1:]])

    def fitted(order: int, trend: bool) -> tuple[float, np.ndarray]:
        used = columns[:, : 2 + order] * [1, trend, *[1] * order]
        weights = np.linalg.lstsq(used, lagged[:, 0], rcond=None)[0]
        squares = np.sum((lagged[:, 0] - used @ weights) ** 2)
        return len(used) * np.log(squares + 1e-300) + 2 * (order + trend), weights

    _, weights = min(
        (fitted(p, trend) for p in range(most + 1) for trend in (False, True)), key=lambda fit: fit[0]
    )
    path = np.append(y - y.mean(), np.zeros(ahead))
    bound = 1e6 * np.abs(path).max()  # on an explosive fit
    for k in range(len(y), len(path)):
        step = weights @ [1, (k - len(y)) / len(y), *path[k - len(weights) + 2 : k][::-1]]
        path[k] = np.clip(step, -bound, bound)
    return y.mean() + np.interp((at - time[-1]) / gap, np.arange(len(path)) - len(y) + 1, path)
