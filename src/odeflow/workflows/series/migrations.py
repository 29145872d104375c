"""Brings the config of a stored series model up to the present format."""

from dataclasses import asdict
from typing import Any

from odeflow.workflows.series.columns import Conventions


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    config = config if "conventions" in config["columns"] else _from_format_1(config)
    return config if "mixed" in config else _from_format_2(config)


def _from_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept no conventions, but its transforms know the range of the training values."""
    columns = config["columns"]
    scaling = config["scaling"]
    variables = dict(zip(columns["variables"], scaling["variables"], strict=True))
    conventions = Conventions(
        time_unit="days" if columns["dates"] else None,
        limits={name: [t["least"] if t["least"] > 0 else None, t["top"]] for name, t in variables.items()},
        ranges={name: [t["least"], t["top"]] for name, t in (variables | scaling["numbers"]).items()},
    )
    columns = columns | {"conventions": asdict(conventions), "trained": True}
    return config | {"columns": columns, "scaling": scaling | {"lead": 0.0}}


def _from_format_2(config: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had latent ODEs alone, no inputs, and doses into one compartment."""
    conventions = config["columns"]["conventions"]
    compartments = dict(conventions["compartments"])
    routes = [compartments.pop("dose")] if "dose" in compartments else []
    return config | {
        "columns": config["columns"]
        | {"conventions": conventions | {"compartments": compartments, "routes": routes}},
        "scaling": config["scaling"] | {"inputs": []},
        "mixed": {},
        "simple": [],
        "network": {"kind": "latent", "count": config["members"], "settings": config["network"]},
        "experience": None,
        "weights": [[[1.0]] * len(config["columns"]["variables"])] * 2,
    }
