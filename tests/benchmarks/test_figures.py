"""The arithmetic, on timings that are made up so that the right figures are known."""

import pytest

from baton.core.errors import BatonError
from benchmarks.load import Timing
from benchmarks.report import read_peers, table
from benchmarks.workloads import mixed_figures, throughput_figures


def test_throughput_is_over_the_whole_time():
    requests = [Timing(10, [11, 12]), Timing(10, [12, 13]), Timing(10, [17, 18])]
    assert throughput_figures(requests, 8) == {"out_tok_s": 48, "ttft_ms": 2000}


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
    }
    header, _, *rows = table("Baton", ours, read_peers(tmp_path / "peers")).splitlines()
    assert [[cell.strip() for cell in row.split("|")[1:-1]] for row in (header, *rows)] == [
        ["workload", "figure", "Baton", "range", "a", "b", "ratio to best peer"],
        ["single", "output, tok/s", "60.0", "50.0 to 90.0", "40.0", "20.0", "1.50 (higher is better)"],
        ["single", "first token, ms", "500.0", "", "800.0", "400.0", "1.25 (lower is better)"],
        ["mixed", "stall, ms", "50.0", "", "", "200.0", "0.25 (lower is better)"],
        ["batch", "output, tok/s", "7.0", "", "", "", ""],
    ]


@pytest.mark.parametrize("line", ["oops", "[]", '{"server": "a"}', '{"server": "a", "workload": "b", "gap_ms": NaN}'])
def test_bad_peers_line_is_named(tmp_path, line):
    (tmp_path / "peers").write_text(f"\n{line}\n")
    with pytest.raises(BatonError, match="peers, line 2"):
        read_peers(tmp_path / "peers")
