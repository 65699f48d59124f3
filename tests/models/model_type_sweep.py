"""Runs every causal model type of transformers through a real handover, and writes the manual's lists of them.

    python -m tests.models.model_type_sweep

A type that neither equals transformers nor is refused ends the run with an error.
"""

import multiprocessing
import os
import re
import tempfile
import textwrap
from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
import transformers

from baton.config.hf_config import ENCODERS
from baton.models.registry import build_model
from baton.utils.errors import BatonError
from tests.support.lab import Lab
from tests.support.model_types import (
    MODEL_TYPES,
    assert_handover_matches,
    assert_runner_matches,
    random_checkpoint,
    start,
    tiny_config,
)
from tests.support.tools import ROOT

PAGE = ROOT / "docs/reference/transformers-models.md"
LISTS_HEADING = "## Model types that run\n"
SERVER_MODULES = (
    "baton.worker.core.startup",
    "baton.worker.frontend.server",
    "baton_cli.commands",
    "baton_router.server",
)
DECODER_TYPES = [each for each in MODEL_TYPES if each not in ENCODERS]


def refusal_of(model_type, folder):
    """Why the fallback refuses it. Otherwise None, once it has equalled transformers with a checkpoint in `folder`."""
    try:
        config = tiny_config(model_type).to_dict()
    except Exception:  # It needs a library that is not installed, or parts that have no default.
        config = {"model_type": model_type}
    try:
        build_model(config, implementation="transformers")
        runner = start(random_checkpoint(folder, model_type))
    except BatonError as error:
        name, reason = str(error).split(" cannot run on the transformers fallback: ")
        assert f"(model_type {config['model_type']!r})" in name
        if re.match(r"\w+Error: ", reason):
            return "it cannot be built or traced, since it needs other inputs or another library"
        return re.sub(r"Layers 0 and \d+", "its layers", reason).removesuffix(", which is not supported")
    assert_runner_matches(runner, folder)
    return None


def lists(refusals):
    """The end of the page, from each model type's refusal."""
    by_reason = defaultdict(list)
    for model_type, reason in refusals.items():
        by_reason[reason].append(f"`{model_type}`")
    fitting = by_reason.pop(None)
    rows = [f"| {reason[0].upper()}{reason[1:]} | {', '.join(names)} |" for reason, names in sorted(by_reason.items())]
    return "\n".join(
        [
            LISTS_HEADING,
            f"These {len(fitting)} model types of transformers {transformers.__version__} passed both checks.\n",
            textwrap.fill(", ".join(fitting), 120, break_on_hyphens=False),
            "\n## Model types that are refused\n",
            f"These {len(refusals) - len(fitting)} were refused, each for the first reason that the worker found.\n",
            "| Reason | Model types |\n|---|---|",
            *rows,
            "",
        ]
    )


def main():
    os.environ["XDG_STATE_HOME"] = (state := tempfile.TemporaryDirectory()).name
    # Each type starts three servers, so these are forked from a process that has imported transformers too.
    multiprocessing.set_forkserver_preload(
        [*SERVER_MODULES, "baton.models.transformers.model", "tests.support.model_types"]
    )
    torch.set_num_threads(1)
    refusals = {}
    for model_type in DECODER_TYPES:
        with tempfile.TemporaryDirectory() as name:
            refusals[model_type] = refusal_of(model_type, folder := Path(name) / "model")
            if not refusals[model_type]:
                with redirect_stdout(StringIO()), Lab(None, None, Path(name)) as lab:
                    assert_handover_matches(lab, folder)
        print(f"{model_type}: {refusals[model_type] or 'equals transformers'}", flush=True)
    PAGE.write_text(PAGE.read_text().partition(LISTS_HEADING)[0] + lists(refusals))
    state.cleanup()


if __name__ == "__main__":
    main()
