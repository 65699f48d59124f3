"""The engine process of a decode worker."""

from baton.worker.engine_process import run_engine
from baton_decode.role import DecodeRole

run_engine(DecodeRole)
