import dataclasses
import json
from html.parser import HTMLParser

import pytest

from autotune.lookup import toolchain_of
from autotune.ops import load_op
from autotune.ops.configs import brief_config
from autotune_db import Measurement, Store, Toolchain
from tests.store.factories import DECODE, H100, SM86, attention_winner, winner

pytest.importorskip("matplotlib")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows = [], [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if data := data.strip():
            self.texts.append(data)
            if self.tags[-1] in ("td", "code") and self.rows:
                self.rows[-1].append(data)

    @property
    def listed(self):
        return sum(row[0].startswith("decode") for row in self.rows if row)

    def __contains__(self, wanted):
        return any(wanted in text for text in self.texts)


@pytest.fixture
def report(cli, tmp_path):
    def write(*flags):
        cli("report", "-o", tmp_path / "report.html", *flags)
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def bench_file(path, peer="cudnn", device=H100.name, latency_us=25.0):
    peers = {peer: {"latency_us": latency_us}, "absent": {"latency_us": None}}
    path.write_text(json.dumps({"device": device, "rows": [{"problem": DECODE, "latency_us": 10.0, "peers": peers}]}))
    return path


def test_the_page_shows_latency_gains_coverage_and_every_config(report, tmp_path):
    sizes = [{"seqlen": seqlen, "kv_quant": name} for seqlen in (1024, 4096) for name in ("none", "q8_0")]
    winners = [attention_winner(H100, problem=size, default_latency_us=12.0) for size in sizes]
    spilled = attention_winner(H100, nth=1, record_type=Measurement, status="spills", latency_us=None, spill_bytes=4321)
    old = attention_winner(SM86, toolchain=Toolchain("3.0.0", "old"))
    Store(writable=True).add([*winners, spilled, old])
    page = report("--bench", bench_file(tmp_path / "bench.json"))

    assert page.tags.count("svg") == 3  # one shape's latency, the default, and one peer
    assert {"none", "q8_0", "1k", "4k", "1.20x", "2.50x", "times as fast as cudnn"} <= set(page.texts)
    summary = page.texts[: page.texts.index("Winning configs")]
    assert {H100.label, "1.20x", SM86.label, "1 stale"} <= set(summary)
    assert ["decode bf16 b1 h16/8 d256 s1024", "10.0", "1.20", brief_config(winners[0].config)] in page.rows
    # Of the preset's 36 problems, four are tuned, and their two at 32k are near them.
    assert [H100.label, "gemma3-12b", "4", "2", "0", "0", "30", "0"] in page.rows
    assert [row[-2:] for row in page.rows if "4,321" in row] == [["4,321", "spills"]]
    assert "compiled, never timed" in page

    narrowed = report("--gpu", "sm90", "--kv-quant", "q8_0", "--seqlen", "4k")
    assert (page.listed, narrowed.listed) == (5, 1)


def test_the_axes_narrow_the_peers_too(report, tmp_path):
    bench = bench_file(tmp_path / "bench.json")
    assert "times as fast as cudnn" in report("--bench", bench, "--seqlen", "4k")
    other = report("--bench", bench, "--seqlen", "1k")
    assert "svg" not in other.tags
    assert "timed against a peer matches" in other


def test_winning_configs_need_no_click_and_empty_sections_are_left_out(report):
    Store(writable=True).add([compiled := attention_winner(SM86)])
    page = report()
    assert brief_config(compiled.config) in page
    assert "details" not in page.tags
    links = [value[1:] for name, value in page.attributes if name == "href" and value.startswith("#")]
    assert links == [value for name, value in page.attributes if name == "id"] == ["winners", "coverage", "toolchains"]


def test_any_ops_latency_is_drawn_against_the_size_that_varies(report):
    op, fields = load_op("tests.tuning.toy_op:SOUND"), {"family": 0}
    config = op.space(None, None)[0]
    shared = {"kind": fields, "config": config, "toolchain": toolchain_of(op, config)}
    Store(writable=True).add([winner(problem=fields | {"size": size}, **shared) for size in (3200, 6400, 12800)])
    page = report("--op", "tests.tuning.toy_op:SOUND")
    assert {"Latency against size", f"family=0 on {H100.label}", "12800"} <= set(page.texts)
    assert [H100.label, "its own problems", "1", "0", "0", "0", "4", "0"] in page.rows
    assert "12800" not in report("--op", "tests.tuning.toy_op:SOUND", "--set", "size=3200")


def test_a_lone_latency_has_a_scale(report):
    Store(writable=True).add([attention_winner(H100, latency_us=8.9)])
    assert {"7", "10", "15"} <= set(report().texts)


def test_stored_text_stays_text_and_nothing_is_fetched(report, tmp_path):
    text = '</text></svg><script>alert(1)</script><img src="x"> $\\frac{1$ {{ 7 * 7 }}'
    device = dataclasses.replace(H100, name=text)
    failed = attention_winner(device, record_type=Measurement, status=text, message=text, config={text: text})
    Store(writable=True).add(
        [attention_winner(device, default_latency_us=12.0, toolchain=Toolchain(text, text)), failed]
    )
    page = report("--bench", bench_file(tmp_path / "bench.json", peer=text, device=text))

    assert not {"script", "img"} & set(page.tags)
    assert {f"times as fast as {text}", f"{text}: {text}", f"{text}={text}", f"{text} (sm90)"} <= set(page.texts)
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert links
    assert all(link.startswith(("#", "data:")) for link in links)


def test_a_large_database_gives_a_bounded_page_that_says_so(report, monkeypatch):
    for limit in ("MAX_CHARTS", "MAX_BARS", "MAX_WINNERS"):
        monkeypatch.setattr(f"autotune.report.page.{limit}", 2)
    winners = [attention_winner(H100, problem={"batch": n}, default_latency_us=10.0 + n) for n in range(1, 6)]
    Store(writable=True).add(winners)
    page = report()

    assert (page.tags.count("svg"), page.listed) == (3, 2)
    assert "2 of 5 shapes" in page
    assert "2 of 5 problems" in page
    assert [text for text in page.texts if text.endswith("0x")] == ["1.50x", "1.10x"]


def test_a_problem_whose_every_config_failed_shows_why(report):
    failure = {"record_type": Measurement, "status": "wrong", "message": "<b>error 9</b>", "latency_us": None}
    Store(writable=True).add([attention_winner(H100, nth=n, **failure) for n in range(2)])
    page = report()
    assert "(2 tried, 2 failed)" in page
    assert page.texts.count("wrong: <b>error 9</b>") == 2
    assert "With no winner" not in report("--seqlen", "1k")


def test_an_empty_database(report, isolated_database):
    page = report()
    assert "No stored winner" in page
    assert not {"h2", "a", "table"} & set(page.tags)
    assert not isolated_database.exists()


def test_bad_input_leaves_the_old_page_and_the_database(cli, tmp_path, isolated_database):
    Store(writable=True).add([attention_winner()])
    cli("report", "-o", page := tmp_path / "report.html")
    old = page.read_text()
    bench = bench_file(tmp_path / "bench.json", latency_us=-1)

    assert "latency_us" in cli("report", "-o", page, "--bench", bench, status=2)
    assert "bench --json" in cli("report", "-o", page, "--bench", page, status=2)
    assert "database" in cli("report", "-o", isolated_database, status=2)
    assert "no folder" in cli("report", "-o", tmp_path / "missing" / "report.html", status=2)
    assert (page.read_text(), len(Store().winners())) == (old, 1)


@pytest.mark.parametrize(
    ("content", "limit"),
    [("[" * 101 + "]" * 101, "100 levels"), ("7" * 101, "100 digits"), (f'"{"a" * 2**20}"', "1 MiB")],
    ids=["deep", "long number", "large"],
)
def test_a_bench_file_past_a_limit_is_refused(cli, tmp_path, monkeypatch, content, limit):
    monkeypatch.setattr("autotune_sweeps.limits.MAX_FILE_MIB", 1)
    (path := tmp_path / "bench.json").write_text(content)
    assert f"past the limit of {limit}" in cli("report", "-o", tmp_path / "report.html", "--bench", path, status=2)
