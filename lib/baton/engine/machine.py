"""A worker's use of what `baton up` lets its workers share: idle cores, and one copy of the weights.

Only the native CPU kernels can use either. They are imported late, since the extension may not have been built.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from baton.kernels.interface import Kernels
from baton.utils.core_table import own_core_share
from baton.utils.weight_folder import WEIGHT_FOLDER_VARIABLE

_STARTUP_SECONDS = 60


def hold_own_cores() -> None:
    """A worker starts on exactly its own cores, so that its first step costs are measured on those."""
    if cores := own_core_share():
        cores.hold(_STARTUP_SECONDS, borrow=False)


def use_idle_cores(kernels: Kernels, ranks: int) -> None:
    if (cores := own_core_share()) and _are_native(kernels):
        from baton.kernels.cpu.threads import borrow_idle_cores

        borrow_idle_cores(cores, ranks)


def shared_weights(kernels: Kernels) -> AbstractContextManager[None]:
    """Load one model inside it. Its weights are then shared with every worker that has the same."""
    if (folder := os.environ.get(WEIGHT_FOLDER_VARIABLE)) and _are_native(kernels):
        from baton.kernels.cpu.shared_weights import share_weights

        return share_weights(Path(folder))
    return nullcontext()


def _are_native(kernels: Kernels) -> bool:
    return kernels.name.startswith("native")
