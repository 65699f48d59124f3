"""A trace gives the same requests however it was saved, or a message that names the line."""

from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.utils.errors import BatonError
from baton_sim.planner import traces
from baton_sim.planner.traces import TraceRequest, read_trace, spread

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-01-01 00:00:02.5000000,40,3\n2024-01-01 00:00:00.0000000,900,80\n"
MOONCAKE = """{"timestamp": 0, "input_length": 900, "output_length": 80, "hash_ids": [0, 1]}
{"timestamp": 2500, "input_length": 40, "output_length": 3, "hash_ids": [2]}
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_trace(path)

    return read


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *(("azure", AZURE.replace(",", mark)) for mark in ",;\t|"),
        ("azure", "Requests of Monday\n\n" + AZURE + ",,\n"),
        (
            "azure",
            'Generated Tokens;note;timestamp;context_tokens;\n80;"a;b";2024-01-01T01:00:00+01:00;900,00;\n'
            "3;;20240101T000002.5Z;40",
        ),
        ("azure", "seconds,ContextTokens,GeneratedTokens\n7.5,40,3\n5,900.0,80\n"),
        ("azure", HEADER + "1700000002.5,40,3\n1700000000,900,80\n"),
        ("azure", HEADER + "1700000002500,40,3\n1700000000000,900,80\n"),
        ("azure", "timestamp,input_length,output_length\n2500,40,3\n0,900,80\n"),
        ("mooncake", MOONCAKE),
        ("mooncake", MOONCAKE.upper()),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_both_formats_are_read_however_they_are_saved(read, kind, text, encoding, newline):
    found, requests = read(text.replace("\n", newline), encoding)
    assert (found, [each[:3] for each in requests]) == (kind, [(0, 900, 80), (2.5, 40, 3)])
    assert [each.blocks for each in requests] == ([(0, 1), (2,)] if kind == "mooncake" else [(), ()])


@given(
    st.datetimes(datetime(2001, 1, 1), datetime(2060, 1, 1)),
    st.lists(st.integers(1, 200_000), min_size=1, max_size=4),
    st.sampled_from(["%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y", "%d-%b-%y", "%a, %B %d, %Y"]),
    st.sampled_from([" %H:%M:%S", " %I:%M:%S %p", "T%H:%M:%S,%fZ", ", %H:%M:%S UTC"]),
)
def test_a_date_is_read_right_or_refused_as_ambiguous(read, first, later, date, clock):
    rows = "".join(f'"{first + timedelta(seconds=each):{date}{clock}}",1,1\n' for each in [0, *later])
    try:
        assert [each.seconds for each in read(HEADER + rows)[1]] == sorted([0, *later])
    except BatonError as error:
        assert "reads in only one way" in str(error) and not date.startswith("%Y") and "%b" not in date.lower()
        assert (first + timedelta(seconds=max(later))).date() != first.date()


def test_one_clear_date_settles_the_order_of_all(read):
    _, requests = read(HEADER + '12/01/2024 23:59:59,"1,234",1\n13/01/2024 0:00,1,1\n')
    assert requests == [TraceRequest(0, 1234, 1), TraceRequest(1, 1, 1)]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "header"),
        (HEADER, "two or more"),
        (AZURE + "01/02/2024 10:00,1,1", "line 4: '01/02/2024 10:00' is not a time.*2024-02-01 or 2024-01-02"),
        (HEADER + "13/01/2024 10:00,1,1\n01/14/2024 10:00,1,1", "line 3: .* another order"),
        (AZURE + "2024-02-30 10:00,1,1", "line 4: .* is not a time"),
        (AZURE + "15:46.7,1,1", "line 4: '15:46.7' is not a time"),
        (AZURE + "2024-01-01 00:00:03Z,1,1", "line 4: .* time zone"),
        (HEADER + "45246.76,1,1\n45246.77,1,1", "line 2: '45246.76' has no unit"),
        (AZURE + "2024-01-01 00:00:03,1.234,1", "line 4: '1.234' is not a number"),
        (AZURE + "2024-01-01 00:00:03,999999999,1", "line 4: .* at most 100000000"),
        (AZURE + "2024-01-01 00:00:03,1,234,1", "line 4: expected 3 values"),
        (AZURE + "2024-01-01 00:00:03,1", "line 4: expected 3 values"),
        ("seconds," + HEADER, "line 1: .* twice"),
        ("timestamp,input_length,output_length,hash_ids\n", "line 1: hash_ids are read only from JSON"),
        (MOONCAKE.replace("40", "-40"), "line 2.*input_length"),
    ],
)
def test_bad_trace_is_refused_with_its_cause(read, text, reason):
    with pytest.raises(BatonError, match=reason):
        read(text)


def test_a_trace_has_a_bound_and_an_encoding(read, monkeypatch):
    with pytest.raises(BatonError, match="save it as UTF-8"):
        read(AZURE, "utf-16")
    monkeypatch.setattr(traces, "MAX_TRACE_BYTES", 1 << 20)
    with pytest.raises(BatonError, match="larger than 1 MiB"):
        read(AZURE + "\n" * (1 << 20))


def test_a_tick_is_spread_but_not_over_a_pause():
    requests = [TraceRequest(at, 1, 1) for at in (0, 0, 2, 4, 6, 6, 600, 602)]
    assert [each.seconds for each in spread(requests)] == [0, 1, 2, 4, 6, 7.1, 600, 602]
