"""What the actors of a Ray cluster without GPUs run."""

import contextlib
import os
from pathlib import Path

from autotune.tuning.lane import Binaries, Lane
from autotune.tuning.replay import Recording
from autotune.tuning.rig import Rig


def replayed_rigs(op_reference, compile_only, cores):
    """Each GPU replays a recording, and logs its work. The second dies in its second finals."""
    if compile_only:
        from autotune.tuning.cluster import node_rigs

        return node_rigs(op_reference, compile_only, cores)
    folder, index = Path(os.environ["TOY_FOLDER"]), os.environ["CUDA_VISIBLE_DEVICES"]
    recording = Recording.load(folder / "toy.jsonl")
    race = recording.race

    async def log_and_race(problem, candidates):
        if index == "1" and (folder / "gpu1").exists():
            os._exit(1)
        (folder / f"gpu{index}").touch()
        return await race(problem, candidates)

    recording.race = log_and_race
    return contextlib.nullcontext([Rig(recording.gpu, [Lane(Binaries(recording), recording)])])
