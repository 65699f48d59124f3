"""The arithmetic, on timings that are made up so that the right figures are known."""

import pytest

from baton.utils.errors import BatonError
from benchmarks import run
from benchmarks.loadgen.client import Timing
from benchmarks.loadgen.workloads import mixed_figures, throughput_figures, undisturbed_figures
from benchmarks.reporting import plots, results, targets
from benchmarks.reporting.report import processor, table
from benchmarks.reporting.results import read_peers
from benchmarks.suites import speculation, structured


def test_throughput_is_over_the_whole_time():
    requests = [Timing(10, [11, 12]), Timing(10, [12, 13]), Timing(10, [17, 18])]
    assert throughput_figures(requests, 8) == {"out_tok_s": 48, "ttft_ms": 2000, "last_ttft_ms": 7000}


def test_stall_counts_only_gaps_that_overlap_a_wait_for_a_first_token():
    streams = [Timing(-50, [0, 1, 4, 5, 6, 26, 27, 28, 33]), Timing(-50, [1, 2, 3, 4, 6])]
    arrivals = [Timing(2, [3, 20]), Timing(4, [6, 20]), Timing(27, [30, 40])]  # stalls of 3, 2 and 5
    assert mixed_figures(streams, arrivals) == {"stall_ms": 3000, "gap_ms": 1000, "ttft_ms": 2000}


def test_no_stall_is_invented():
    with pytest.raises(BatonError, match="no stream"):
        mixed_figures([Timing(0, [5, 6])], [Timing(1, [2])])


def test_ratio_is_to_the_best_peer_of_each_figure(tmp_path):
    lines = [
        '{"server": "a", "workload": "single", "out_tok_s": 40, "ttft_ms": 800}',
        "",
        '{"server": "b", "workload": "single", "out_tok_s": 20, "ttft_ms": 400}',
        *(f'{{"server": "b", "workload": "mixed", "stall_ms": {stall}}}' for stall in (100, 900, 200)),
    ]
    (tmp_path / "peers").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    ours = {
        ("single", "out_tok_s"): [90, 50, 60],
        ("single", "ttft_ms"): [500],
        ("mixed", "stall_ms"): [50],
        ("batch", "out_tok_s"): [7],
        ("always single", "ttft_ms"): [200],
        ("beside a single", "ttft_ms"): [200],
    }
    header, _, *rows = table("Baton", ours, read_peers(tmp_path / "peers")).splitlines()
    assert [[cell.strip() for cell in row.split("|")[1:-1]] for row in (header, *rows)] == [
        ["workload", "figure", "Baton", "range", "a", "b", "ratio to best peer"],
        ["single", "output, tok/s", "60.0", "50.0 to 90.0", "40.0", "20.0", "1.50 (higher is better)"],
        ["single", "TTFT, ms", "500.0", "", "800.0", "400.0", "1.25 (lower is better)"],
        ["mixed", "stall, ms", "50.0", "", "", "200.0", "0.25 (lower is better)"],
        ["batch", "output, tok/s", "7.00", "", "", "", ""],
        ["always single", "TTFT, ms", "200.0", "", "800.0", "400.0", "0.50 (lower is better)"],
        ["beside a single", "TTFT, ms", "200.0", "", "", "", ""],
    ]


def test_a_peers_precisions_are_not_mixed_into_one_median(tmp_path):
    line = '{"server": "a", "weights": "%s", "workload": "single", "out_tok_s": %d}\n'
    (tmp_path / "peers").write_text(line % ("bf16", 40) + line % ("q4_0", 70) + line % ("bf16", 42))
    assert read_peers(tmp_path / "peers") == {
        "a bf16": {("single", "out_tok_s"): [40, 42]},
        "a q4_0": {("int4 single", "out_tok_s"): [70]},
    }


def test_a_target_is_judged_against_the_best_peer_of_its_model_and_precision(tmp_path):
    line = '{"server": "%s", "weights": "%s", "model": "%s", "workload": "single", "out_tok_s": %d}\n'
    large = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    lines = [("a", "q8_0", "", 50), ("b", "Q8_0", "", 60), ("a", "q4_0", "", 100), ("a", "q4_0", large, 10)]
    (tmp_path / "peers").write_text("".join(line % each for each in lines))
    ours = {"int8 single": 90, "int4 single": 120, "int4 single, SmolLM2-1.7B-Instruct": 13}
    saved = {"precisions": results.record("Z", [], {(name, "out_tok_s"): [rate] for name, rate in ours.items()})}
    _, *rows = targets.rows(saved, peers := read_peers(tmp_path / "peers"))
    assert [(row[2], row[4]) for row in rows if row[2]] == [("1.5", "met"), ("1.2", "MISSED"), ("1.3", "met")]
    plots.draw(saved, peers, tmp_path)
    assert all(f">{text}<" in (tmp_path / "precisions.svg").read_text() for text in ("Baton int4", "b Q8_0", "13"))


@pytest.mark.parametrize(
    "line",
    [
        "oops",
        "[]",
        '{"server": "a"}',
        '{"server": "a", "workload": "b", "gap_ms": NaN}',
        '{"server": "a", "workload": "b", "weights": "q6_k"}',
    ],
)
def test_bad_peers_line_is_named(tmp_path, line):
    (tmp_path / "peers").write_text(f"\n{line}\n")
    with pytest.raises(BatonError, match="peers, line 2"):
        read_peers(tmp_path / "peers")


def test_undisturbed_itl_leaves_out_the_start_and_the_end():
    streams = [Timing(0, [1, 11, 21, 31, 33, 35]), Timing(0, [31, 33, 35, 36, 37, 38, 39, 40, 41, 42])]
    assert undisturbed_figures(streams) == {"undisturbed_gap_ms": 2000}


def test_speculation_compares_rates_and_outputs():
    off = [Timing(0, [6], "a", 30), Timing(10, [14], "b", 10)]
    on = [Timing(0, [3], "a", 30), Timing(10, [11], "c", 10)]
    rates = {"off_tok_s": 4, "on_tok_s": 10, "speedup": 2.5}
    assert speculation.figures(off, on, 8, 6) == rates | {"equal_percent": 50, "drafted": 8, "accepted_percent": 75}


def test_structured_compares_times_and_outputs():
    off = [Timing(0, [1, 6], "a", 30), Timing(10, [14], "b", 10)]
    on = [Timing(0, [1, 3], "a", 30), Timing(10, [11], "c", 10)]
    times = {"off_ms": 5000, "on_ms": 2000, "time_ratio": 0.4}
    assert structured.jump_figures(off, on, 30) == times | {"jumped_percent": 75, "equal_percent": 50}


def test_processor_is_named_precisely(tmp_path):
    (tmp_path / "info").write_text(
        "cpu family\t: 26\nmodel\t\t: 2\nmodel name\t: Z\nflags\t: avx2 avx512f avx512_bf16\n"
    )
    assert processor(tmp_path / "info") == "Z (family 26, model 2, AVX-512 with bf16)"


PEERS = {
    "llama": {("batch", "out_tok_s"): [50], ("mixed", "stall_ms"): [4000]},
    "vllm": {("batch", "out_tok_s"): [70], ("mixed", "stall_ms"): [400]},
}
PAIR = {
    ("auto batch", "out_tok_s"): [70, 77, 200],
    ("auto batch", "over_serve"): [0.9, 0.96, 1],
    ("auto mixed", "stall_ms"): [100],
    ("auto mixed", "undisturbed_gap_ms"): [25],
    ("auto mixed", "ttft_ms"): [4000],
    ("start", "seconds"): [10],
}


def test_targets_are_met_missed_or_left_open():
    _, *rows = targets.rows({"pair": results.record("Z", [], PAIR)}, PEERS)
    assert [(measured, verdict) for _, _, measured, _, verdict in rows] == [
        ("", "not measured"),
        ("0.96", "met"),
        ("1.1", "MISSED"),
        ("0.25", "MISSED"),
        ("4", "MISSED"),
        ("", "nothing to compare with"),
        ("10", "MISSED"),
        *[("", "not measured")] * 2,
    ]


def test_saved_results_are_reported_and_drawn_again(tmp_path, capsys):
    trace = {("tight: pair", "goodput"): [1.5], ("loose: pair", "goodput"): [3]}
    trace |= {("tight", "auto_over_best"): [0.9]}
    saved = {"pair": results.record("Z", [], PAIR), "trace t": results.record("Z", [], trace)}
    results.save(tmp_path / "saved", saved)
    run.main(["--saved", "--results", str(tmp_path / "saved")])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    assert ["auto batch", "output, tok/s", "77.0", "70.0 to 200.0"] in rows
    assert ["tight: pair", "goodput, requests/s", "1.50", ""] in rows
    assert ["trace t", "tight targets: `auto` over the best other", "0.9", "at least 0.95", "MISSED"] in rows
    plots.draw(saved, PEERS, tmp_path)
    assert {path.stem for path in tmp_path.glob("*.svg")} == {"throughput", "mixed", "trace-t"}
    assert all(f">{text}<" in (tmp_path / "throughput.svg").read_text() for text in ("77", "vllm", "70", "Z"))
