"""Either role, with a decoder's embeddings. Their prompts borrow pages, so that they can be read in chunks."""

from torch import Tensor

from baton.engine.scheduler.sequence import Sequence
from baton.protocol.wire import Dispatch
from baton.worker.core.connector import Role, WrappedRole


class EmbeddingRole(WrappedRole):
    def __init__(self, role: Role, unfinished: dict[int, Tensor]) -> None:
        super().__init__(role)
        self._unfinished = unfinished
        self._numbers: dict[str, int] = {}  # of sequences, by job id

    def submit(self, dispatch: Dispatch) -> Sequence:
        sequence = self._role.submit(dispatch)
        if dispatch.job.inputs:
            sequence.family.shared_tokens = 0  # Every row is needed, so no cache can help, and none keeps its KV.
            self._numbers[dispatch.job.id] = sequence.number
        return sequence

    def close(self, job_id: str) -> None:
        self._role.close(job_id)
        if job_id in self._numbers:
            self._unfinished.pop(self._numbers.pop(job_id), None)
