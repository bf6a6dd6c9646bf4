import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ["autotune", "db/autotune_db", "kernels/autotune_kernels", "sweeps/autotune_sweeps"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    builders = pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = builders.WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    return {
        path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    }


def test_the_wheel_holds_the_four_packages_and_nothing_that_shadows_another(unpacked):
    names = {path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"}
    assert names == {"autotune", "autotune_db", "autotune_kernels", "autotune_sweeps"}
    assert not [folder for folder in ("kernels", "db", "sweeps") if (ROOT / folder / "__init__.py").exists()]


@pytest.mark.parametrize("package", PACKAGES)
def test_the_wheel_holds_every_file_of_a_package(unpacked, package):
    assert files_in(unpacked / Path(package).name) == files_in(ROOT / package)


def test_presets_and_migrations_work_outside_the_checkout(unpacked, tmp_path):
    program = """
import autotune_db, autotune_sweeps, json
autotune_db.Store("new.db", writable=True)
print(json.dumps([autotune_db.__file__, autotune_sweeps.__file__, len(autotune_sweeps.load_workload().problems)]))
"""
    # Without `site`, the editable install's paths are never added.
    path = os.pathsep.join(
        [str(unpacked), sysconfig.get_path("purelib"), *(each for each in sys.path if "-packages" in each)]
    )
    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", program], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    )
    *modules, problems = json.loads(printed)
    assert all(Path(module).is_relative_to(unpacked) for module in modules)
    assert problems == 12
    assert (tmp_path / "new.db").stat().st_size > 0
