"""Prints, as JSON, what the default config of each problem needs on an architecture. Run by test_compile.py."""

import dataclasses
import json
import sys

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.runtime.launching import compile_plan
from autotune_kernels.runtime.targets import target_named


def first_that_fits(target, first_token=0, defaults_of=None, **fields):
    problem = ATTENTION.problem_from_json(fields)
    call = ATTENTION.make_inputs(problem, "meta", 0)
    if first_token:
        call = dataclasses.replace(call, k=call.k[:, first_token:], v=call.v[:, first_token:])
    for config in ATTENTION.default_configs(problem, target_named(defaults_of or target.arch)):
        needs = compile_plan(ATTENTION.plan(problem, config, call, target), target)
        if needs.shared_memory <= target.shared_memory:
            break
    return {"problem": problem.describe(), "variant": config["variant"], **vars(needs)}


target = target_named(sys.argv[1])
print(json.dumps([first_that_fits(target, **fields) for fields in json.loads(sys.argv[2])]))
