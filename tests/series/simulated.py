"""Simulated records whose true curves are known."""

import numpy as np
import pandas as pd


def growth(subjects, seed=0, visits=8):
    """Logistic growth to a size of each subject's own, seen at irregular ages with 3% noise."""
    rng = np.random.default_rng(seed)
    group = rng.choice(["control", "fed"], (subjects, 1))
    size = 200 * np.exp(0.25 * rng.normal(size=(subjects, 1)) + 0.3 * (group == "fed"))
    age = np.round((np.arange(visits) + rng.random((subjects, visits))) * 20 / visits, 2)
    weight = size / (1 + np.exp((8 - age) / 3)) * np.exp(0.03 * rng.normal(size=age.shape))
    return pd.DataFrame(
        {
            "animal": np.repeat([f"{k:03}" for k in range(subjects)], visits),
            "age": age.ravel(),
            "weight": weight.round(2).ravel(),
            "group": np.repeat(group, visits),
        }
    )


def dosing(subjects, seed=0):
    """Three boluses of random size and timing, eliminated at a common rate, sampled with 5% noise."""
    rng = np.random.default_rng(seed)
    rows = []
    for subject in range(subjects):
        given, amounts = np.round([0, *rng.uniform(4, 20, 2)], 1), rng.choice([50, 100, 200], 3)
        rows += [(subject, t, amount, np.nan) for t, amount in zip(given, amounts, strict=True)]
        volume = 10 * np.exp(0.15 * rng.normal())
        for t in np.round(rng.uniform(0.5, 24, 6), 2):
            conc = np.sum(amounts * (t >= given) * np.exp(-0.15 * (t - given))) / volume
            rows.append((subject, t, np.nan, round(conc * np.exp(0.05 * rng.normal()), 3)))
    return pd.DataFrame(rows, columns=["id", "time", "dose", "conc"])


def heated(rows, seed=0):
    """A body whose heating is the square of a power that is switched now and then."""
    rng = np.random.default_rng(seed)
    power = np.repeat(rng.uniform(-1, 2, rows), rng.integers(3, 15, rows))[:rows].round(2)
    temperature = [25.0]
    for level in power[:-1]:
        temperature.append(temperature[-1] + 0.15 * (20 + 5 * level**2 - temperature[-1]))
    noisy = temperature + 0.05 * rng.normal(size=rows)
    return pd.DataFrame({"t": range(rows), "power": power, "temperature": noisy.round(3)})
