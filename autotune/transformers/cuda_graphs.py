"""Capturing a step as a CUDA graph."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

Outputs = TypeVar("Outputs")


def capture(step: Callable[[], Outputs], device: torch.device) -> tuple[Callable[[], None], Outputs]:
    """Returns what replays the step, and the outputs that each replay writes. No kernel runs yet."""
    graph = torch.cuda.CUDAGraph()
    capturing = torch.cuda.graph(graph, stream=_side_stream(device), capture_error_mode="thread_local")
    # A capture that fails does not put the stream back.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.current_stream(device)), capturing:
        outputs = step()
    return graph.replay, outputs


def warm_up(step: Callable[[], Outputs], device: torch.device) -> Outputs:
    """Runs the step on the capture's stream, since libraries must set themselves up for it before the capture."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        outputs = step()
    main.wait_stream(side)
    return outputs


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def noting_waits(device: torch.device) -> Iterator[list[str]]:
    """Gives the places where the host waited for the GPU. A capture that fails on one can leave CUDA unusable."""
    waits: list[str] = []
    if device.type != "cuda":
        yield waits
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for each in caught:
        if "synchronizing CUDA operation" in str(each.message):
            waits.append(f"{each.filename}:{each.lineno}")
        elif "Synchronization debug mode" not in str(each.message):
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
