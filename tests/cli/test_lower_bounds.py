"""Baton works with the oldest release of each dependency that pyproject.toml allows."""

import json
import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.tools import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# torch's oldest is several gigabytes where there is no CPU build of it. The `gpu` tests have run on that release.
# The bound of transformers is the release in GPU machines' images, which comes with an older huggingface-hub.
NOT_PINNED = {"torch", "transformers"}
# Between them, these use every dependency.
TESTS = [
    "tests/api/http/test_app.py",
    "tests/api/http/test_protocol.py",
    "tests/api/input/test_multimodal.py",
    "tests/telemetry/test_tracing.py",
    "tests/cli/test_chat.py",
    "tests/cli/test_up.py::test_with_no_argument_it_serves_the_real_model_and_ctrl_c_leaves_nothing",
    "tests/config/test_settings.py",
    "tests/formats/test_samples.py",
    "tests/operator/controller/test_redis.py",
    "tests/pool/api/test_structured.py",
    "tests/pool/operations/test_tracing.py",
    "tests/store/weights/test_hub.py",
]
FROZEN_ROUTER = "tests/pool/faults/test_pauses.py::test_a_worker_cancels_the_jobs_of_a_frozen_router"


def lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("cpu", "video"))
    for each in map(Requirement, sum(extras, project["dependencies"])):
        (bound,) = (specifier.version for specifier in each.specifier if specifier.operator in (">=", "=="))
        if each.name not in NOT_PINNED and (not each.marker or each.marker.evaluate()):
            yield each, bound


def test_the_oldest_allowed_dependencies_work(tmp_path):
    """They are installed in a folder that comes first on the path. NIXL's own dependencies would bring torch."""
    pins = {each.name: f"{each.name}[{','.join(each.extras)}]=={bound}" for each, bound in lower_bounds()}
    alone = [pins.pop(name) for name in list(pins) if name.startswith("nixl")]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path / "oldest"]
    for arguments in ([*pins.values()], *(["--no-deps", each] for each in alone)):
        subprocess.run([*install, *arguments], check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # A newer release, which is still on the path, may name a plugin for pytest that the oldest lacks.
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_asyncio.plugin,pytest_timeout"}
    environment |= plugins | {"PYTHONPATH": str(tmp_path / "oldest")}

    bounds = {each.name: Version(bound) for each, bound in lower_bounds()}
    program = "import importlib.metadata as m, json, sys; print(json.dumps([*map(m.version, sys.argv[1:])]))"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program, *bounds], env=environment))
    assert dict(zip(bounds, map(Version, found), strict=True)) == bounds
    for chosen in (["-m", "not slow", *TESTS], [FROZEN_ROUTER]):
        command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "tests", *chosen]
        run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert not run.returncode, run.stdout[-8000:] + run.stderr[-2000:]
