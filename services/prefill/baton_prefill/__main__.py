"""The engine process of a prefill worker."""

from baton.worker.engine_process import run_engine
from baton_prefill.role import PrefillRole

run_engine(PrefillRole)
