"""Finds the periods of the cycles in long records."""

import numpy as np

LEAST_VALUES = 12
_MOST_PERIODS = 3
_MOST_HARMONICS = 6
_MOST_SERIES = 20
_MOST_VALUES = 50_000
_PADDING = 8
_PEAKS = 30


def harmonics(clock: np.ndarray, period: float, gap: float) -> np.ndarray:
    """The cosine and sine of each harmonic that samples `gap` apart can show, `(..., 2H)`."""
    count = int(np.clip(period / gap / 2 + 0.05, 1, _MOST_HARMONICS))
    angles = 2 * np.pi * clock[..., None] * np.arange(1, count + 1) / period
    return np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*clock.shape, 2 * count)


def usual_gap(subject: np.ndarray, clock: np.ndarray) -> float:
    """The mean of the gaps near the median one, so that months count as a twelfth of a year."""
    gaps = np.diff(clock)[np.diff(subject) == 0]
    gaps = gaps[gaps > 1e-5 * np.median(gaps[gaps > 0])] if (gaps > 0).any() else np.ones(1)
    median = np.quantile(gaps, 0.5, method="lower")
    return float(gaps[np.abs(gaps / median - 1) < 0.3].mean())


def find_periods(subject: np.ndarray, clock: np.ndarray, value: np.ndarray) -> list[float]:
    """The periods that stand out of the spectra, strongest first. The arrays are sorted by subject."""
    gap = usual_gap(subject, clock)
    edges = np.flatnonzero(np.diff(subject)) + 1
    series = [
        (t[-_MOST_VALUES:], y[-_MOST_VALUES:])
        for t, y in zip(np.split(clock, edges), np.split(value, edges), strict=True)
    ]
    series = [(t, y) for t, y in series if len(t) >= LEAST_VALUES and np.ptp(t) > 8 * gap and np.ptp(y)]
    if 2 * len(series) <= len(edges) + 1 - bool(series):
        return []
    series = [(t, _detrended(t, y)) for t, y in series[:_MOST_SERIES]]
    periods: list[float] = []
    for _ in range(_MOST_PERIODS):
        period = _strongest(series, gap, lenient=not (periods or len(edges)))
        if period is None or any(abs(period / known - 1) < 0.15 for known in periods):
            break
        periods.append(_refined(series, period, gap))
        series = [(t, _residuals(harmonics(t, periods[-1], gap), y)) for t, y in series]
    return periods


def _residuals(columns: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y - columns @ np.linalg.lstsq(columns, y, rcond=1e-3)[0]


def _trend(t: np.ndarray) -> np.ndarray:
    return np.polynomial.legendre.legvander(2 * (t - t[0]) / np.ptp(t) - 1, 1 if len(t) < 40 else 3)


def _detrended(t: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _residuals(_trend(t), y)


def _strongest(series: list[tuple[np.ndarray, np.ndarray]], gap: float, lenient: bool) -> float | None:
    """The highest peak that noise with a smooth spectrum would hardly make.

    A short series has too few frequencies to show that. If `lenient`, a peak with much of the power will do.
    """
    longest = max(np.ptp(t) for t, _ in series)
    step = max(gap, longest / (4 * _MOST_VALUES))
    size = _PADDING * int(longest / step + 2)
    power = sum(_spectrum(t, y, step, size) for t, y in series)
    assert isinstance(power, np.ndarray)
    lowest = int(1.8 * size * step / np.median([np.ptp(t) for t, _ in series]))
    rising = np.diff(power, prepend=np.inf, append=0) > 0
    peaks = np.flatnonzero(rising[:-1] & ~rising[1:] & (np.arange(len(power)) >= lowest))
    needed = 2 + 1.5 * (np.log(size / _PADDING) + 2) / len(series) ** 0.5
    for rank, peak in enumerate(peaks[np.argsort(-power[peaks])][:_PEAKS]):
        reach = max(peak // 2, 6 * _PADDING)
        around = np.median(power[max(peak - reach, 0) : peak + reach])
        share = power[max(peak - 2 * _PADDING, 0) : peak + 2 * _PADDING].sum() / power.sum()
        if power[peak] > needed * around or (lenient and rank == 0 and share > 0.3):
            return float(size * step / peak)
    return None


def _spectrum(t: np.ndarray, y: np.ndarray, step: float, size: int) -> np.ndarray:
    """The periodogram of tapered values in their nearest slots, as shares of the whole."""
    edge = np.minimum(t - t[0], t[-1] - t) / np.ptp(t)
    taper = np.sin(np.pi / 2 * np.minimum(edge / 0.15 + 0.2, 1)) ** 2
    power = np.abs(np.fft.rfft(np.bincount(np.rint((t - t[0]) / step).astype(int), y * taper), size)) ** 2
    return power / (power.sum() or 1) + 1e-300


def _refined(series: list[tuple[np.ndarray, np.ndarray]], period: float, gap: float) -> float:
    """The period nearby that fits best; or a whole number of samples, if that fits about as well."""
    thinned = [(t[keep], y[keep]) for t, y in series for keep in [_some(len(t), 4000 // len(series))]]

    def deviance(candidate: float) -> float:
        left = [
            _residuals(np.c_[_trend(t), harmonics(t, candidate, max(gap, period / 4))], y) for t, y in thinned
        ]
        return sum(len(r) * np.log(r @ r + 1e-300) for r in left)

    resolution = period / max(np.ptp(t) for t, _ in series)
    for width in (0.25, 0.05):
        period = min(period / (1 + width * resolution * np.linspace(-1, 1, 11)), key=deviance)
    whole = gap * max(round(period / gap), 2)
    return float(whole if deviance(whole) < deviance(period) + 6 else period)


def _some(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
