"""Reads a profile of either form."""

import os
from pathlib import Path

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps.files import TextFile, open_binary
from autotune_sweeps.grid import located
from autotune_sweeps.profiles.summary import Profile
from autotune_sweeps.profiles.table import is_profiler_table, read_table_profile
from autotune_sweeps.profiles.trace import is_trace, read_trace_profile


def read_profile(path: str) -> Profile:
    with located(path), open_binary(Path(os.path.expanduser(path))) as stream:
        file = TextFile(stream)
        if is_trace(file.head):
            profile = read_trace_profile(file)
        elif is_profiler_table(text := file.whole()):
            profile = read_table_profile(text)
        else:
            raise InvalidInputError(
                "not a torch.profiler profile: give the file from export_chrome_trace(), "
                "or the text of key_averages().table() with its header"
            )
        if not profile.total_us:
            shapes = "; `autotune sweep` can still read its shapes" if profile.has_shapes else ""
            raise InvalidInputError(f"the profile has no GPU time: profile with ProfilerActivity.CUDA{shapes}")
    return profile
