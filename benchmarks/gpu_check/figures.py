"""Computes the figures from the records, and holds their targets."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.gpu_check.catalog import CHUNKS, MODELS, OTHER_MODELS
from benchmarks.gpu_check.records import Machine, Records, Step, Transfer, step_key


class Figure(NamedTuple):
    name: str
    value: float
    unit: str  # It starts with % for a share.
    basis: str  # what the value was computed from
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


def figures(records: Records) -> Iterator[Figure]:
    """Yields each figure whose records all exist."""

    def step(workload: str, model: str = "llama-8b") -> Step | None:
        return found if isinstance(found := records.get(step_key(model, workload)), Step) else None

    if not isinstance(machine := records.get("machine"), Machine):
        return
    for model, target in ("llama-8b", 80), ("llama-8b-fp8", None):
        for each in filter(None, (step("decode-1", model), step("decode-64", model))):
            yield _bandwidth(each, each.weight_bytes + each.kv_bytes, "of weights and KV", machine, target)
    if prefill := step("prefill-8192"):
        rate = prefill.flops / prefill.seconds
        basis = f"{_ms(prefill)}, {rate / 1e12:.0f} TFLOP/s"
        yield Figure(_name(prefill), 100 * rate / machine.flops_per_second, "% of bf16 arithmetic", basis, 70)
        if fp8 := step("prefill-8192", "llama-8b-fp8"):
            yield Figure(_name(fp8), prefill.seconds / fp8.seconds, " times as fast as bf16", _ms(fp8), 1.4)
    if greedy := step("greedy-256"):
        for each in filter(None, (step("sampled-256"), step("penalised-256"))):
            basis = f"{_ms(each)} against {_ms(greedy)}"
            yield Figure(_name(each), 100 * greedy.seconds / each.seconds, "% of greedy", basis, 95)
    for tokens in CHUNKS:
        mixed, decode, chunk = step(f"mixed-{tokens}"), step("decode-64"), step(f"prefill-{tokens}")
        if mixed and decode and chunk:
            ratio = mixed.seconds / (decode.seconds + chunk.seconds)
            basis = f"{_ms(mixed)} against {_ms(decode)} + {_ms(chunk)}"
            yield Figure(_name(mixed), ratio, " times its two parts", basis, at_most=1.1)
    for each in filter(None, (step("experts-64", model) for model in MODELS)):
        yield _bandwidth(
            each, each.weight_bytes, f"of weights, {each.experts_touched:.1f} experts a layer", machine, 65
        )
    if isinstance(transfer := records.get("transfer"), Transfer):
        basis = f"{transfer.baton / 1e9:.2f} against {transfer.bare / 1e9:.2f} GB/s"
        share = 100 * transfer.baton / transfer.bare
        yield Figure("KV between two processes over TCP", share, "% of a bare socket", basis, 70)
    for workload, plain in ("drafts-16", step("decode-16")), ("lora-64", step("decode-64")):
        if plain and (other := step(workload)):
            basis = f"{_ms(other)} against {_ms(plain)}"
            yield Figure(_name(other), other.seconds / plain.seconds, " times a step without", basis)
    for model in OTHER_MODELS:
        for each in filter(None, (step("decode-1", model), step("decode-64", model))):
            yield _bandwidth(each, each.weight_bytes + each.kv_bytes, "of weights and KV", machine, None)
        if prefill := step("prefill-4096", model):
            rate = prefill.prompt_tokens / prefill.seconds / 1000
            yield Figure(_name(prefill), rate, " thousand tokens a second", _ms(prefill))


def _bandwidth(step: Step, size: float, what: str, machine: Machine, target: float | None) -> Figure:
    share = 100 * size / step.seconds / machine.bytes_per_second
    return Figure(_name(step), share, "% of bandwidth", f"{_ms(step)} for {size / 1e9:.1f} GB {what}", target)


def _name(step: Step) -> str:
    return f"{step.model}: {step.description}"


def _ms(step: Step) -> str:
    return f"{1000 * step.seconds:.2f} ms"
