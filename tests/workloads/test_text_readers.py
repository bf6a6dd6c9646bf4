import gzip

import pytest

from autotune import InvalidInputError
from autotune_sweeps import load_workload

CSV = "phase,batch,heads,head_dim,seqlen,kv_quant\ndecode,2,16/8,256,4096,q8_0\nprefill,1,12,64,2505,\n"
CSV_PROBLEMS = ["decode bf16 b2 h16/8 d256 s4096 q8_0", "prefill bf16 b1 h12/12 d64 s2505"]
FMHA = """# FP16, ragged
bin/fmha.exe -v 0 -runs 1 -s 128 -d 32 -min-s 1 -b 2 -epsilon 0.02
#bin/fmha.exe -s 96
# INT8
bin/fmha.exe -il -int8 -min-s 384
bin/fmha.exe -h 8 -gqa 2 -causal-mask -v1
"""
FMHA_PROBLEMS = [
    "prefill fp16 b2 h16/16 d32 s1..128 non-causal varlen",
    "prefill int8 b128 h16/16 d64 s384 non-causal varlen interleaved",
    "prefill fp16 b128 h8/2 d64 s384",
]
LOG = """llama_model_loader: loaded meta data with 30 key-value pairs
print_info: arch = gemma3
print_info: n_layer = 26
print_info: n_head = 8
print_info: n_head_kv = 4
print_info: n_swa = 512
print_info: n_embd_head_k = 256
print_info: n_embd_head_v = 256
llama_context: n_seq_max = 1
llama_context: n_ctx = 2048
llama_context: n_ubatch = 256
llama_kv_cache: size = 9.00 MiB (2048 cells), K (q8_0): 6.00 MiB, V (q4_0): 3.00 MiB
llama_context: graph splits = 2
"""
SAVED = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without BOM": lambda text: text.encode("utf-16-be"),
    "Latin-1": lambda text: f"# résumé\n{text}".encode("latin-1"),
    "blank rows": lambda text: text.replace("\n", "\n\n"),
    "upper case": lambda text: text.upper().replace("GRID", "grid"),
    "hard spaces": lambda text: text.replace(" ", "\u00a0"),
    "fenced": lambda text: f"```text\n{text}```\n",
    "gzipped": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("text", [CSV, FMHA, LOG, '[[grid]]\nhead_dim = 64\nseqlen = "4k"\n'], ids=range(4))
def test_a_file_as_people_save_it(described, save, text, way):
    assert described(save(SAVED[way](text), "saved")) == described(save(text))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "empty"),
        (b"PK\x03\x04\0\0\0\0", "not a text file"),
        # A gzip header holds the time, and pytest-xdist needs the same id in every worker.
        pytest.param(gzip.compress(CSV.encode())[:-12], "cut short", id="half a gzip file"),
        ('```json\n{"traceEvents": []}\n```', "remove what stands before"),
        ("Dear all,\nsee the shapes below.", "cannot tell what this file is"),
        ('{"model_type": "llama",\n}', "not valid JSON.*line 2"),
    ],
)
def test_files_that_are_no_workload(described, save, content, message):
    with pytest.raises(InvalidInputError, match=message):
        described(save(content))


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        f"Shapes by batch, seqlen and so on\n\n{CSV},,,,,\n",
        CSV.replace("head_dim", "Head Dim").replace("seqlen", "seq_len (tokens)").replace("4096", '"4,096"'),
        CSV + CSV,
        "".join(f"| {line.replace(',', ' | ')} |\n" for line in CSV.replace("\n", "\n--,--\n", 1).splitlines()),
    ],
)
def test_csv(described, save, text):
    assert described(save(text)) == CSV_PROBLEMS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("2505", "many"), "line 3: seqlen must be a whole number"),
        (CSV.replace("4096", "4,096"), "line 2: the row has 7 cells"),
        (CSV.replace("4096", '"256,512"'), "line 2: seqlen"),
        (CSV.replace("kv_quant", "kv_qant"), "line 1: unknown column 'kv_qant': did you mean kv_quant"),
        (CSV.replace("kv_quant", "bs"), "two columns stand for batch"),
        ("head_dim,seqlen,sliding_window\n64,4096,1024\n", "unknown column 'sliding_window': give it as window,"),
        ("head_dim,heads,n_kv\n64,32,8\n", "unknown column 'n_kv': give it as seqlen or kv_heads,"),
        (CSV.splitlines()[0], "no rows"),
        (CSV.replace("4096", "4.10E+03"), "line 2: seqlen 4.10E.03 may be rounded"),
        ("head_dim;seqlen;calls\n64;128;12.000\n", "line 2: calls 12.000 is ambiguous: write 12000 or"),
    ],
)
def test_bad_csv(described, save, text, message):
    with pytest.raises(InvalidInputError, match=message):
        described(save(text))


@pytest.mark.parametrize(
    ("line", "ending"),
    [
        ("seqlen = 4k\n", 'write "4k" in quotes'),
        ("heads = 16/8", 'write "16/8" in quotes'),
        ('kv_quant = ["none", q8_0]\n', 'write "q8_0" in quotes'),
        ("seqlen = 1, 2  # both\n", r"column 11\)"),
    ],
)
def test_a_sweep_file_names_the_word_that_needs_quotes(described, save, line, ending):
    with pytest.raises(InvalidInputError, match=f"not valid TOML.*{ending}$"):
        described(save(f"[[grid]]\n{line}"))


def test_csv_rows_that_are_no_problem_are_left_out_with_a_note(save):
    rows = ["name;head_dim;seqlen", "#1 chat;64;4.096E+03", "#old;64;128", "total recall;64;2,56E+02", "Total;128;4352"]
    workload = load_workload([save("\n".join(rows))])
    assert [problem.seqlen for problem in workload.problems] == [4096, 256]
    assert [note.partition(": ")[2] for note in workload.notes[1:]] == [
        "left out line 3: a comment",
        "left out line 5: a summary of other rows",
    ]


@pytest.mark.parametrize("label", ["Grand Total", "Total (2 rows)", "TOTAL ALL", "**Total**", "Avg"])
def test_a_csv_summary_row_by_another_name(save, label):
    workload = load_workload([save(f"name,head_dim,seqlen\nchat,64,128\n{label},128,256\n")])
    assert [problem.seqlen for problem in workload.problems] == [128]
    assert workload.notes[-1].endswith("line 3: a summary of other rows")


def test_csv_calls_add_up_and_other_columns_are_named(save):
    workload = load_workload([save("head_dim,seqlen,calls,team\n64,128,5,a\n64,256,1,a\n64,128,2,b\n")])
    assert list(workload.weights.values()) == [7, 1]
    assert workload.notes[0].endswith("ignored: team")


@pytest.mark.parametrize(
    "text",
    [
        FMHA,
        FMHA.replace("\n", " "),
        FMHA.replace(" -b 2", " \\\n  -b 2"),
        FMHA.replace("-s 128", "-s\n128"),
        FMHA.replace("#bin", "# bin"),
        FMHA.replace("#bin", "REM bin").replace("bin/", "bin\\"),
        FMHA.replace("#bin", "@rem was: bin"),
        FMHA.replace("#bin", "::bin"),
        FMHA.replace("#bin", ":: bin").replace("\n", " "),
        FMHA.replace("-s 96", "-s 96 && bin/fmha.exe -s 64"),
        FMHA.replace("-s 96", "-s 96 && bin/fmha.exe -s 64").replace("\n", " "),
        FMHA.replace("-s 96", "-s 96 or bin/fmha.exe -s 64"),
        FMHA.replace("384\n", "384&&"),
        FMHA.replace(" -b 2", " `\n  -b 2"),
        FMHA.replace(" -b 2", " ^\n  -b 2"),
        FMHA.replace(" -b 2", " -b 2 -ignore-b1opt -force-unroll -warm-up-runs 3"),
    ],
)
def test_fmha_commands(described, save, text):
    assert described(save(text)) == FMHA_PROBLEMS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nfmha.exe -s 64 -alibi", "line 2: no problem stands for the flag -alibi"),
        ("fmha.exe -s 64 128", "'128' is neither"),
        ("fmha.exe -s", "-s must be"),
        ("#fmha.exe", "comment"),
    ],
)
def test_bad_fmha_commands(described, save, text, message):
    with pytest.raises(InvalidInputError, match=message):
        described(save(text))


def test_an_fmha_command_that_cannot_be_tuned_is_left_out_with_a_note(save):
    workload = load_workload([save(f"{FMHA}bin/fmha.exe -e4m3\n")])
    assert [problem.describe() for problem in workload.problems] == FMHA_PROBLEMS
    assert [note.partition(": ")[2] for note in workload.notes] == [
        "left out line 3: a comment",
        "left out line 7: no problem stands for the flag -e4m3",
    ]


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("make bin/fmha.exe", "it only names fmha.exe"),
        ("FMHA=bin/fmha.exe", "it only names fmha.exe"),
        ("if [ -x bin/fmha.exe ]; then", "it only names fmha.exe"),
        ("$FMHA -s 256", "sizes with no fmha.exe before them"),
    ],
)
def test_a_scripts_other_lines_are_no_fmha_commands(save, line, why):
    workload = load_workload([save(f"{line}\ntime bin/fmha.exe -s 64\ncd bin && ./fmha.exe -s 96\n")])
    assert [problem.seqlen for problem in workload.problems] == [64, 96]
    assert [note.partition(": ")[2] for note in workload.notes] == [f"left out line 1: {why}"]


def test_an_fmha_command_needs_no_flags(described, save):
    assert described(save("bin/fmha.exe\n")) == ["prefill fp16 b128 h16/16 d64 s384 non-causal"]


def test_log(described, save):
    sizes = [("decode", "s1024"), ("decode", "s2048"), ("prefill", "s256"), ("prefill", "s2048 q256")]
    assert described(save(LOG)) == [
        f"{phase} bf16 b1 h8/4 d256 {size} q8_0/q4_0{window}"
        for window in ("", " window 511,0")
        for phase, size in sizes
    ]


def test_a_context_past_the_runs_own_gets_a_note(save):
    [note] = load_workload([save(LOG)], context=2**17).notes
    assert "ends at 2,048 tokens: use --seqlen" in note
    assert not load_workload([save(LOG)], context=2048).notes


def test_log_of_an_older_version_in_a_container(described, save):
    older = LOG.replace("print_info", "llm_load_print_meta").replace("llama_context", "llama_new_context_with_model")
    prefixed = "".join(f"llama-1  | 2025-03-12T10:00:00Z \x1b[32m{line}\x1b[0m\n" for line in older.splitlines())
    assert described(save(prefixed, "older")) == described(save(LOG))


def test_log_of_several_runs_keeps_those_that_loaded(layers, save):
    plain = LOG.replace("n_swa = 512", "n_swa = 0")
    failed = plain.replace("n_head = 8", "n_head = 64").replace("graph splits = 2", "failed to create context")
    second_context = plain[plain.index("llama_context") :].replace("q8_0", "f16").replace("q4_0", "f16")
    path = save(failed + plain + second_context)
    assert layers(path) == {"h8/4 d256 q8_0/q4_0", "h8/4 d256"}
    assert "line 1: it failed to load" in load_workload([path]).notes[0]


def test_log_with_sizes_for_each_layer(layers, save):
    pattern = "llama_model_loader: - kv 9: gemma4.attention.sliding_window_pattern arr[bool,3] = [true, false, true]\n"
    text = LOG.replace("print_info: arch", pattern + "print_info: n_embd_head_k_swa = 128\nprint_info: arch")
    assert layers(save(text.replace("n_head_kv = 4", "n_head_kv = [4, 2, 0]"))) == {
        "h8/4 d128/256 q8_0/q4_0 window 511,0",
        "h8/2 d256 q8_0/q4_0",
    }


def with_metadata(key, value, log=LOG):
    return log.replace(
        "print_info: arch", f"llama_model_loader: - kv 9: gemma4.{key} arr[i32,26] = {value}\nprint_info: arch"
    )


def test_a_pattern_that_is_cut_short_goes_on_as_it_began(layers, save):
    log = LOG.replace("n_head_kv = 4", f"n_head_kv = {[4, 4, 2] * 8}")
    log = with_metadata("attention.head_count_kv", "[4, 4, ...", log)
    assert layers(save(with_metadata("attention.sliding_window_pattern", "[true, true, false, tr...", log))) == {
        "h8/4 d256 q8_0/q4_0 window 511,0",
        "h8/2 d256 q8_0/q4_0",
    }


def test_a_pattern_that_is_cut_before_its_first_full_layer_rules_out_none(layers, save):
    assert layers(save(with_metadata("attention.sliding_window_pattern", "[true, true,..."))) == layers(save(LOG))


@pytest.mark.parametrize(
    "text", [LOG.replace("gemma3", "llama4"), LOG.replace("n_swa = 512", "n_swa = 512\nprint_info: is_swa_any = 0")]
)
def test_a_window_that_no_layer_slides_by(layers, save, text):
    assert layers(save(text)) == {"h8/4 d256 q8_0/q4_0"}


def test_trial_loads_and_unfinished_runs_are_left_out_with_a_note(described, save):
    trial = LOG.replace("n_ctx = 2048", "n_ctx = 131072").replace("gemma3", "gemma3\nprint_info: no_alloc = 1")
    path = save(trial + LOG + LOG[: LOG.index("llama_context")], "runs")
    assert described(path) == described(save(LOG))
    assert [note.partition("left out ")[2] for note in load_workload([path]).notes] == [
        "the run from line 1: a trial load",
        "the run from line 28: it ends before its context is made",
    ]


def test_splits_of_a_hybrid_model_count_against_its_attention_layers(save):
    text = LOG.replace("n_layer = 26", "n_layer = 64").replace("2048 cells", "2048 cells, 16 layers")
    [note] = load_workload([save(text.replace("splits = 2", "splits = 34"))]).notes
    assert "graph splits = 34: in llama.cpp, attention fell to the CPU in 16 layers" in note


@pytest.mark.parametrize(("splits", "fell"), [("2", False), ("54", True), ("290 (with bs=512), 3 (with bs=1)", False)])
def test_log_says_when_attention_fell_to_the_cpu(save, splits, fell):
    notes = load_workload([save(LOG.replace("splits = 2", f"splits = {splits}"))]).notes
    assert any("fell to the CPU" in note for note in notes) == fell


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("srv    load_model: loading model 'a.gguf'", "GGUF file, or log again with -lv 4"),
        (LOG[: LOG.index("llama_context")], "finishes loading"),
        (LOG.replace("n_head_kv = 4", "n_head_kv = [4, 4\n, 2]"), "line 5: the list n_head_kv is cut short"),
    ],
)
def test_logs_that_say_too_little(described, save, text, message):
    with pytest.raises(InvalidInputError, match=message):
        described(save(text))
