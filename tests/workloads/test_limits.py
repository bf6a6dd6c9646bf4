"""Input past a limit gets a quick refusal that names it, and input within the limits takes no more than its share."""

import csv
import gzip
import json
import re
import struct
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import InvalidInputError
from autotune_sweeps import limits, load_workload, parse_axes
from autotune_sweeps.profiles.reading import read_profile
from tests.workloads.test_profiles import HEADER, TRACE, operator, table

DEEP = "[" * 50_000 + "]" * 50_000
LONG = "7" * 6000
GRID = "head_dim = 64\n[[grid]]\n"
LOG = "print_info: n_embd = 512\nprint_info: n_head = {}\nllama_context: n_ctx = {}\n"


def gguf_with(array):
    return b"GGUF" + struct.pack("<IQQQ1sI", 3, 0, 1, 1, b"a", 9) + array


def gzipped(start, mebibytes):
    return gzip.compress(start) + gzip.compress(b"z" * 2**20) * mebibytes


NESTING, DIGITS, LAYERS = "100 levels", "100 digits", "1,024 layers"
OVERSIZED = {
    "deep trace": ('{"traceEvents": [{"ph": "X", "args": ' + DEEP + "}]}", NESTING),
    "deep before the events": ('{"a": ' + DEEP + ', "traceEvents": []}', NESTING),
    "long event": (gzipped(b'{"traceEvents": [{"name": "', 1000), "8 MiB"),
    "long text": (gzipped(b"text", 1000), "256 MiB"),
    "deep config": ('{"model_type": "llama", "a": ' + DEEP + "}", NESTING),
    "deep recording": ('{"problem": ' + DEEP + "}", NESTING),
    "deep sweep": (f"{GRID}seqlen = {DEEP}", NESTING),
    "dotted key": (GRID + '"a".' * 50_000 + "b = 1", NESTING),
    "deep GGUF": (gguf_with(struct.pack("<IQ", 9, 1) * 5000), NESTING),
    "deep log": (LOG.format("[" * 5000, 512), NESTING),
    "long GGUF": (gguf_with(struct.pack("<IQ", 8, 2**40)), "256 MiB"),
    "sweep number": (f"{GRID}seqlen = {LONG}", DIGITS),
    "hexadecimal": (f"{GRID}seqlen = 0x{LONG}", DIGITS),
    "JSON number": (f'[{{"seqlen": {LONG}}}]', DIGITS),
    "log number": (LOG.format(8, LONG), DIGITS),
    "CSV number": ("head_dim;seqlen\n64;1" + ",000" * 2000, DIGITS),
    "table number": (table(("gemm", "0us", "1us", LONG), total="1us"), DIGITS),
    "layers": ({"model_type": "qwen3", "num_hidden_layers": 10**10}, LAYERS),
    "nested layers": ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**10}}, LAYERS),
    "repeated layers": ({"model_type": "gpt_neo", "attention_types": [[["global"], 10**10]]}, LAYERS),
    "log layers": (LOG.format([8] * 2000, 512), LAYERS),
    "sweep string": (f'{GRID}seqlen = "{"1," * 100_000}"', "10,000 characters"),
    "shared values": (f"seqlen = {list(range(1, 5000))}\n" + "[[grid]]\n" * 5000, "1,000,000 shared values"),
}
SWEEPING_UNDER_CAPS = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (500 * 10**6,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (3, 3))
from autotune.cli import main
sys.exit(main(["sweep", sys.argv[1], "--dry-run"]))
"""


@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_input_is_refused_within_3_seconds_and_500_mb(save, name):
    content, limit = OVERSIZED[name]
    result = subprocess.run([sys.executable, "-c", SWEEPING_UNDER_CAPS, save(content)], capture_output=True, text=True)
    assert result.returncode == 2, result.stderr[-1000:]
    assert f"past the limit of {limit}" in " ".join(result.stderr.split())


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "workloads.md").read_text()
    stated = re.findall(r"\| ([\d,]+)[\w ]* \|$", page.partition("## Limits")[2].partition("\n## ")[0], re.MULTILINE)
    enforced = [value for name, value in vars(limits).items() if name.startswith("MAX_")] + [csv.field_size_limit()]
    assert sorted(int(number.replace(",", "")) for number in stated) == sorted(enforced)


@pytest.mark.parametrize(
    "content", ["head_dim,seqlen\n" + "64,128\n" * 4 + "bad", "fmha.exe -s 128\n" * 4 + "fmha.exe -bad"]
)
def test_reading_stops_at_too_many_problems(save, monkeypatch, content):
    monkeypatch.setattr(limits, "MAX_PROBLEMS", 3)
    with pytest.raises(InvalidInputError, match="past the limit of 3 problems"):
        load_workload([save(content)])


def test_a_table_whose_rows_far_exceed_its_total_is_refused(save):
    with pytest.raises(InvalidInputError, match="past the limit of 100 rows"):
        read_profile(save(table(*[(f"kernel{n}", "0us", "9us", 1) for n in range(200)], total="1us")))


def test_a_trace_may_be_longer_than_its_longest_event(save):
    large = {"ph": "i", "name": "[{" * (7 * 2**19)}
    assert read_profile(save({"traceEvents": [large, large, *TRACE["traceEvents"]]})).total_us == 100


def test_brackets_in_a_sweep_files_comments_are_no_nesting(described, save):
    assert described(save(f"# it's {'[.' * 200} {LONG}\n{GRID}seqlen = '''128'''")) == [
        "prefill bf16 b1 h32/8 d64 s128"
    ]


def test_a_count_of_labels_costs_nothing(layers, save):
    pytest.importorskip("transformers")
    assert layers(save({"model_type": "gpt2", "num_labels": 10**10})) == {"h12/12 d64"}


def test_a_shape_of_text_is_not_multiplied(save):
    with pytest.raises(InvalidInputError, match="not as this operator's usually are"):
        load_workload([save([operator("aten::scaled_dot_product_attention", 0, 1, [["a", 2**50, 1, 1, 64]] * 3)])])


@given(st.lists(st.text('\\"[]{}a'), min_size=1), st.integers(1, 9), st.sampled_from([100, 101]))
def test_nesting_is_counted_across_chunks_and_not_in_strings(strings, size, depth):
    text = (f"[{json.dumps(strings)[1:-1]}," + "[" * (depth - 1)).encode()
    nesting = limits.Nesting()
    with pytest.raises(InvalidInputError) if depth > 100 else nullcontext():
        for start in range(0, len(text), size):
            nesting.check(text[start : start + size])


REPETITIVE = {
    "brackets": lambda n: "(" * n,
    "log words": lambda n: "llama_model_load" * (n // 16),
    "cache types": lambda n: "print_info: " + "k (a): " * (n // 7),
    "table headers": lambda n: "Name Self CPU % " * (n // 16),
    "table spaces": lambda n: f"{HEADER}\nkernel{' ' * n}x",
    "operator name": lambda n: [operator("flash_attn" * (n // 10), 0, 1, [])],
    "wide CSV": lambda n: "head_dim,seqlen" + "," * (n // 4) + "\n64,128" * (n // 40),
}


@pytest.mark.parametrize("name", REPETITIVE)
def test_repetitive_input_takes_linear_time(save, name):
    def seconds(size):
        path, start = save(REPETITIVE[name](size)), time.process_time()
        with suppress(InvalidInputError):
            load_workload([path])
        return time.process_time() - start

    assert seconds(400_000) < 16 * seconds(50_000) + 0.2


def test_a_long_list_of_values_is_split_in_linear_time():
    started = time.process_time()
    assert parse_axes({"window": "[1,0]," + "," * 200_000 + "(2,0)"}) == {
        "window": ({"window": (1, 0)}, {"window": (2, 0)})
    }
    with pytest.raises(InvalidInputError, match="window must be"):
        parse_axes({"window": "[," * 100_000})
    assert time.process_time() - started < 2
