"""A program that knows nothing of autotune, but for when to stop: `program.py DEVICE [RANKS]`."""

import subprocess
import sys
import time

import torch
from plain_kernels import gather, gathered

if __name__ == "__main__":
    from autotune.capture import summary

    if ranks := int(sys.argv[2]) if sys.argv[2:] else 0:
        children = [subprocess.Popen([sys.executable, __file__, sys.argv[1]]) for _ in range(ranks)]
        sys.exit(max(child.wait() for child in children))
    table, rows = torch.rand(50, device=sys.argv[1]), torch.arange(300, device=sys.argv[1]) * 7 % 50
    while not hasattr(gather, "best_config") or summary.unfinished(summary.events()):
        assert torch.equal(gathered(table, rows), table[rows])
        time.sleep(0.01)
    print(type(gather).__module__)
