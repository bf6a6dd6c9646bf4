"""`autotune run`: a program's `triton.autotune` kernels get the tuner and the database."""

import os
import shutil
import signal
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from autotune.capture import installing
from autotune.cli.options import DbOption
from autotune.recording_file import RecordingFile
from autotune_kernels.errors import InvalidInputError

app = typer.Typer(add_completion=False, rich_markup_mode="rich")


@app.command("run", context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="Such as: python train.py")],
    frozen: Annotated[bool, typer.Option("--frozen", help="Only look configs up: time nothing.")] = False,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Note the launches, for `autotune sweep FILE`.")
    ] = None,
    db: DbOption = None,
) -> None:
    """Run a program. Its kernels start at once, on a stored config or the first that fits, and are tuned meanwhile."""
    from autotune_db import Store  # only for a sound command, since it brings SQLAlchemy

    if not shutil.which(command[0]):
        raise InvalidInputError(f"there is no program {command[0]!r} to run: write `autotune run -- python train.py`")
    site = Path(installing.__file__).with_name("site")
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))}
    if db:
        variables["AUTOTUNE_DB"] = str(Store(db).path or db)  # the program may change its folder
    if frozen:
        variables[installing.FROZEN_VARIABLE] = "1"
    if record:
        RecordingFile(record := record.expanduser().absolute()).add(Counter())  # a bad path fails now
        variables["AUTOTUNE_RECORD"] = str(record)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    # The program takes this process's place, so its signals, its terminal and its exit status are its own.
    os.execvpe(command[0], command, os.environ | variables)
