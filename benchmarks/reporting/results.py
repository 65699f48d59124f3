"""What was measured: the samples, the file that keeps them between runs, and other servers' figures."""

import json
import math
import re
import sys
from collections import defaultdict
from pathlib import Path

import msgspec

from baton.utils.errors import BatonError
from baton.utils.parsing import read_text

Samples = dict[tuple[str, str], list[float]]  # by (workload, figure)
Peers = dict[str, Samples]  # by server

MAX_FILE_BYTES = 64 << 20
PEER_FIGURES = {"out_tok_s", "ttft_ms", "stall_ms", "gap_ms"}
QUANTIZATIONS = {"8": "int8", "4": "int4"}  # Baton's, by the bits of a weight


class Record(msgspec.Struct):
    """One run of one suite."""

    machine: str
    notes: list[str]
    series: list[tuple[str, str, list[float]]]

    @property
    def samples(self) -> Samples:
        return {(workload, figure): values for workload, figure, values in self.series}


Results = dict[str, Record]  # by title


def record(machine: str, notes: list[str], samples: Samples) -> Record:
    return Record(machine, notes, [(*key, values) for key, values in samples.items()])


def workload_name(workload: str, quantization: str | None, model: str | None) -> str:
    """Such as "single" or "int4 single, SmolLM2-1.7B-Instruct". Only figures of the same name are compared."""
    name = f"{quantization} {workload}" if quantization else workload
    return f"{name}, {model.rpartition('/')[2]}" if model else name


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def load(path: Path) -> Results:
    try:
        return msgspec.json.decode(read_text(path, MAX_FILE_BYTES), type=Results)
    except msgspec.DecodeError as error:
        raise BatonError(f"{path} does not hold saved results: {error}") from None


def save(path: Path, results: Results) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(results))
    except OSError as error:
        raise BatonError(f"Cannot write {path}: {error.strerror}") from None


def read_peers(path: Path) -> Peers:
    """Read JSON lines such as {"server": "vllm", "workload": "batch", "out_tok_s": 70.1}.

    A line may name its `weights`, such as "q4_0". A server counts as a separate peer for each, and is compared with
    Baton's quantisation of as many bits. A line names its `model` if that is not the one that all suites measure.
    """
    peers: Peers = defaultdict(lambda: defaultdict(list))
    for number, line in enumerate(read_text(path, MAX_FILE_BYTES).splitlines(), 1):
        if not line.strip():
            continue
        try:
            result = json.loads(line)
            server, workload = str(result["server"]), str(result["workload"])
        except (ValueError, LookupError, TypeError):
            raise BatonError(f"{path}, line {number}: expected a JSON object with `server` and `workload`") from None
        weights, model = (str(result.get(key) or "") for key in ("weights", "model"))
        server = f"{server} {weights}".strip()
        bits = re.search(r"[0-9]+", weights)
        if bits and bits[0] not in (*QUANTIZATIONS, "16", "32"):
            raise BatonError(f"{path}, line {number}: Baton has no weights of {bits[0]} bits to set beside {weights}")
        workload = workload_name(workload, bits and QUANTIZATIONS.get(bits[0]), model)
        for figure in PEER_FIGURES & result.keys():
            if type(result[figure]) not in (int, float) or not 0 < result[figure] < math.inf:
                raise BatonError(f"{path}, line {number}: {figure} must be a positive number")
            peers[server][workload, figure].append(result[figure])
    if not peers:
        raise BatonError(f"{path} holds no results")
    return peers
