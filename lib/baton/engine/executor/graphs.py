"""Picks the graphs that a model's small steps are replayed from, if its back end has any."""

from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.executor.cuda_graphs import CudaGraphs, can_capture
from baton.engine.executor.kv_pool import KVPool
from baton.kernels.interface import SupportsCpuGraphs, SupportsCudaGraphs
from baton.models.base import CausalLM
from baton.utils.slow_paths import report_slow_path

Graphs = CudaGraphs | CpuGraphs | None


def make_graphs(model: CausalLM, pool: KVPool, max_batch: int) -> Graphs:
    kernels, tp = model.kernels, model.tp
    if isinstance(kernels, SupportsCpuGraphs) and model.supports_graphs:
        return CpuGraphs(model, kernels, pool)
    if not isinstance(kernels, SupportsCudaGraphs):
        return None
    if not model.supports_graphs:
        cause = "this model's implementation cannot be captured"
    elif not tp.min(int(can_capture(model, pool)), model.kernels.device):  # A capture takes every rank.
        cause = "its experts or recurrent layers wait for the GPU"
    else:
        try:
            return CudaGraphs(model, kernels, pool, max_batch)
        except RuntimeError as error:
            if tp.size > 1:  # The others would wait for its part of the steps that it has skipped.
                raise
            cause = f"their capture failed: {error}"
    report_slow_path("graphs", f"Steps run without CUDA graphs, which is the slower path, since {cause}")
    return None
