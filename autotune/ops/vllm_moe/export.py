"""Winners as the files that vLLM and SGLang read: one for each layer and card, from tokens to a config."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from autotune.lookup import staleness
from autotune.ops.front import Export
from autotune.ops.vllm_moe import installed
from autotune.ops.vllm_moe.names import is_slice, sglang_name, vllm_name
from autotune.ops.vllm_moe.op import VLLM_MOE
from autotune.ops.vllm_moe.problem import TOKEN_COUNTS, MoeProblem
from autotune.ops.vllm_moe.space import KEYS
from autotune_db import Device, Winner
from autotune_db.records import recency

USAGES = {
    "vllm": "VLLM_TUNED_CONFIG_FOLDER={folder} vllm serve MODEL --moe-backend triton",
    "sglang": "SGLANG_MOE_CONFIG_DIR={folder} sglang serve --model-path MODEL --moe-runner-backend triton",
}
_TIMED_ON_VLLM = (
    "these configs were timed on vLLM's kernel, not on SGLang's, which is its sibling: compare before you deploy"
)
_WITHOUT_VLLM = (
    "vLLM is not installed here. A few of the files that it ships have further counts, such as 8,192 tokens, which "
    "these files would hide: an export beside vLLM keeps them"
)


def export(engine: str, winners: Sequence[tuple[MoeProblem, Winner]]) -> Export:
    layers: dict[tuple[str, Device], list[tuple[MoeProblem, Winner]]] = defaultdict(list)
    for problem, winner in sorted(winners, key=lambda pair: (is_slice(pair[1].device.name), recency(pair[1]))):
        layers[problem.describe_layer(), winner.device].append((problem, winner))
    files, subjects, notes = {}, dict[PurePosixPath, str](), []
    for (layer, device), own in layers.items():
        subject, (problem, latest) = f"{layer} on {device.label}", own[0]
        by_tokens = {each.tokens: winner for each, winner in sorted(own, key=lambda pair: pair[0].tokens)}
        name = (
            vllm_name(problem, device.name)
            if engine == "vllm"
            else sglang_name(problem, device.name, latest.toolchain.triton)
        )
        if obstacle := _obstacle(device, by_tokens):
            notes.append(f"left out {subject}: {obstacle}")
        elif name in files:
            notes.append(
                f"left out {subject}: its file is also that of {subjects[name]}. "
                "To choose, narrow the export with --set, as in --set hidden=2048"
            )
        else:
            configs = {tokens: {key: winner.config[key] for key in KEYS} for tokens, winner in by_tokens.items()}
            if engine == "vllm":  # it reads one file only, so ours hides its own at the counts that we did not time
                configs = dict(sorted((installed.shipped_configs(problem, device.name) | configs).items()))
            problems = [f"{layer} t{tokens} on {device.name}" for tokens in by_tokens]
            files[name], subjects[name] = (f"{json.dumps(configs, indent=4)}\n".encode(), problems), subject
            if why := next(filter(None, (staleness(VLLM_MOE, winner) for winner in by_tokens.values())), None):
                notes.append(f"{subject} is stale ({why}): `autotune verify --op {VLLM_MOE.name}` renews it")
    if files and engine == "sglang":
        notes.append(_TIMED_ON_VLLM)
    elif files and not installed.source_file():
        notes.append(_WITHOUT_VLLM)
    return Export(files, USAGES[engine], notes)


def _obstacle(device: Device, by_tokens: dict[int, Winner]) -> str:
    if not device.is_card:
        return "it was compiled, and never timed. Sweep it on the card"
    if "-on-" in device.arch:
        return "it was timed under TRITON_OVERRIDE_ARCH, so its times are no real card's"
    if missing := [str(tokens) for tokens in TOKEN_COUNTS if tokens not in by_tokens]:
        return (
            f"it has no winner at {','.join(missing)} tokens, where an engine would run the config of another count. "
            "Sweep it without --tokens"
        )
    return ""
