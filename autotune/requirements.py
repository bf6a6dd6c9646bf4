"""The versions of its dependencies that this release declares."""

import itertools
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

DISTRIBUTION = "triton-attention-autotune"


class Supported(NamedTuple):
    requirement: str
    """As pip takes it."""
    floor: Version
    cap: Version | None
    """The first release that is not supported."""


def supported(name: str) -> Supported:
    requirement = next(each for each in map(Requirement, _declared()) if each.name == name)
    bounds = {bound.operator: Version(bound.version) for bound in requirement.specifier}
    return Supported(f"{name}{requirement.specifier}", bounds[">="], bounds.get("<"))


def _declared() -> list[str]:
    """In a checkout, an editable install's metadata may be older than `pyproject.toml`."""
    path = Path(__file__).parents[1] / "pyproject.toml"
    project = tomllib.loads(path.read_text(encoding="utf-8")).get("project", {}) if path.is_file() else {}
    if project.get("name") != DISTRIBUTION:
        return metadata.requires(DISTRIBUTION) or []
    return [*project["dependencies"], *itertools.chain(*project["optional-dependencies"].values())]
