"""One form of mixed model for all variables, as a member of the pool."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from odeflow.workflows.series.dataset import Dataset
from odeflow.workflows.series.members import Cells
from odeflow.workflows.series.mixed.design import Design
from odeflow.workflows.series.mixed.fitting import fit_mixed
from odeflow.workflows.series.mixed.links import MixedLink
from odeflow.workflows.series.mixed.model import MixedModel

FORMS = {
    "additive": "an additive mixed model",
    "proportional": "a proportional mixed model",
    "drug": "a compartment model",
    "effect": "a model of the doses' effect",
}
_ARRAYS = ("variances", "mean", "covariance")


def suitable_links(data: Dataset) -> dict[str, list[MixedLink | None]]:
    """For each form that suits some variable, each variable's link, or `None` where it does not suit."""
    found = [_links_of(data, variable) for variable in range(len(data.columns.variables))]
    return {
        form: [links.get(form) for links in found] for form in FORMS if any(form in links for links in found)
    }


def _links_of(data: Dataset, variable: int) -> dict[str, MixedLink]:
    index = data.of_variable(variable)
    transform = data.scaling.variables[variable]
    y = data.in_own_units(variable, index)
    links = {"additive": MixedLink.standard(y, logarithmic=False)}
    if transform.least >= 0 and len(np.unique(y)) > 2:
        links["proportional"] = MixedLink.standard(y, logarithmic=True)
    if data.columns.dose:
        links["effect"] = links.get("proportional" if transform.knee else "additive", links["additive"])
        dosed = data.time[index] >= data.first_dose[data.subject[index]]
        if dosed.any() and _may_be_a_drug(y[~dosed], y[dosed]):
            links["drug"] = MixedLink.from_zero(y[dosed])
    return links


def _may_be_a_drug(before: np.ndarray, after: np.ndarray) -> bool:
    """It is about 0 before the first dose, and no more negative than an assay's noise makes it."""
    high = np.quantile(after, 0.9)
    return bool(
        high > 0 and after.min() > -0.2 * high and (not len(before) or np.median(np.abs(before)) < 0.2 * high)
    )


@dataclass(frozen=True, eq=False)
class MixedMember:
    """Both lists have an entry for each variable."""

    links: list[MixedLink]
    models: list[MixedModel | None]

    @classmethod
    def fit(
        cls, data: Dataset, trains: np.ndarray, form: str, links: list[MixedLink | None]
    ) -> "MixedMember":
        """`trains` marks the observations to learn from."""
        indices = (index[trains[index]] for index in map(data.of_variable, range(len(links))))
        models = [
            fit_mixed(data, k, index, link, form) if link else None
            for k, (link, index) in enumerate(zip(links, indices, strict=True))
        ]
        return cls([link or MixedLink() for link in links], models)

    def knows(self, variable: int) -> bool:
        return self.models[variable] is not None

    def bend(self, variable: int) -> float:
        model = self.models[variable]
        return model.bend() if model else 0.0

    def draw(
        self,
        like: Dataset,
        variable: int,
        subject: np.ndarray,
        clock: np.ndarray,
        random: np.random.Generator,
    ) -> np.ndarray:
        model = self.models[variable]
        assert model is not None
        return model.draw(like, subject, clock, random)

    def normals(self, history: Dataset, cells: Cells) -> np.ndarray:
        normals = np.full((3, len(cells.clock)), np.nan)
        for variable, model in enumerate(self.models):
            index = np.flatnonzero(cells.variable == variable)
            if model and len(index):
                normals[:2, index] = model.predict(
                    history, variable, cells.subject[index], cells.clock[index].astype(float)
                )
                normals[2, index] = 0
        return normals

    def stored(self, form: str) -> tuple[list[Any], dict[str, torch.Tensor]]:
        """Its config, and its tensors under `mixed.FORM.`."""
        config = [
            m and {"link": asdict(m.link), "design": asdict(m.design), "size": m.size} for m in self.models
        ]
        fitted = [(k, model) for k, model in enumerate(self.models) if model]
        return config, {
            f"mixed.{form}.{k}.{name}": torch.tensor(getattr(m, name)) for k, m in fitted for name in _ARRAYS
        }

    @classmethod
    def restored(cls, form: str, config: list[Any], tensors: dict[str, torch.Tensor]) -> "MixedMember":
        def model(k: int, entry: dict[str, Any]) -> MixedModel:
            arrays = (tensors[f"mixed.{form}.{k}.{name}"].numpy() for name in _ARRAYS)
            return MixedModel(
                MixedLink(**entry["link"]), Design.from_config(entry["design"]), entry["size"], *arrays
            )

        models = [entry and model(k, entry) for k, entry in enumerate(config)]
        return cls([m.link if m else MixedLink() for m in models], models)
