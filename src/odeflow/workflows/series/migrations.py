"""Brings the config of a stored series model up to the present format."""

from dataclasses import asdict
from typing import Any

from odeflow.workflows.series.columns import Conventions


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept no conventions, but its transforms know the range of the training values."""
    columns = config["columns"]
    if "conventions" in columns:
        return config
    scaling = config["scaling"]
    variables = dict(zip(columns["variables"], scaling["variables"], strict=True))
    conventions = Conventions(
        time_unit="days" if columns["dates"] else None,
        limits={name: [t["least"] if t["least"] > 0 else None, t["top"]] for name, t in variables.items()},
        ranges={name: [t["least"], t["top"]] for name, t in (variables | scaling["numbers"]).items()},
    )
    columns = columns | {"conventions": asdict(conventions), "trained": True}
    return config | {"columns": columns, "scaling": scaling | {"lead": 0.0}}
