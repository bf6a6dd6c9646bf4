"""Prints the targets for MLA, sparse MLA and real models' dense shapes, from what `autotune bench --json` measured.

autotune bench mla --peers flashmla --flashmla-library _flashmla_C.abi3.so --json > mla.json
autotune bench dense --fa3-library _vllm_fa3_C.abi3.so --json > dense.json
python benchmarks/attention/real_shapes.py mla.json dense.json
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from targets import Rows, Target, against_fastest, against_peers, in_formats, read_reports

from autotune.cli.output import print_table
from autotune_sweeps import load_workload

DENSE = load_workload(["dense"]).problems
IN_16_BITS = [problem for problem in load_workload(["mla"]).problems if not problem.is_quantized]
MLA = [problem for problem in IN_16_BITS if not problem.top_k]
SPARSE = [problem for problem in IN_16_BITS if problem.top_k]
EIGHT_BITS = ("fp8_e4m3", "q8_0")


def speed_targets(rows: Rows) -> Iterator[Target]:
    yield Target("MLA decode, against FlashMLA", against_peers(rows, MLA, "flashmla"), 0.97)
    for name in EIGHT_BITS:
        few_heads = in_formats([problem for problem in MLA if problem.heads == 16], name)
        yield Target(f"{name}: 16 heads, against FlashMLA's bf16", against_peers(rows, few_heads, "flashmla"), 1.5)
    for name in ("none", *EIGHT_BITS):
        width = "bf16" if name == "none" else "fp8"
        ratios = against_peers(rows, in_formats(SPARSE, name), "flashmla")
        yield Target(f"{name}: sparse decode, against FlashMLA's {width}", ratios, mean=1.0)
    yield against_fastest("ten dense shapes", rows, DENSE, 0.95, 1.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path, help="what `autotune bench --json` printed")
    device, rows = read_reports(parser.parse_args().reports)
    header = ("work", "target", "geometric mean", "lowest", "verdict", "")
    print_table(header, (target.cells() for target in speed_targets(rows)), numeric=header[2:4], title=device)


if __name__ == "__main__":
    main()
