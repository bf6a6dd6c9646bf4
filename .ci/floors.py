"""Prints pip constraints that pin each dependency to the oldest release that pyproject.toml allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [line for lines in project["optional-dependencies"].values() for line in lines]
for requirement in map(Requirement, project["dependencies"] + extras):
    for bound in requirement.specifier:
        if bound.operator == ">=":
            floor = Version(bound.version)
            print(f"{requirement.name}=={floor.major}.{floor.minor}.{floor.micro}.*")  # some exist only as .post0
