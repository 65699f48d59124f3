"""The wheel and a git install each run the main job, away from the checkout."""

import subprocess
import sys
from pathlib import Path
from urllib.parse import quote
from zipfile import ZipFile

import pytest

from tests.support.pool import fetch
from tests.support.up import baton_up, run_main_job

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.usefixtures("smollm")]

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def scripts(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv/bin"


def test_the_wheel_is_a_router_without_torch_and_a_pool_with_its_extra(tmp_path, scripts):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT)  # by way of the source archive
    (wheel,) = tmp_path.glob("*.whl")
    page = {
        str(path.relative_to(CHECKOUT / "router")) for path in CHECKOUT.glob("router/baton_router/status/page/static/*")
    }
    assert page and page <= set(ZipFile(wheel).namelist())
    run(scripts / "pip", "install", wheel)
    installed = run(scripts / "pip", "list")
    assert "torch" not in installed and "transformers" not in installed
    run(scripts / "python", "-c", "import baton_operator.main, baton_router.server", cwd=tmp_path)
    assert "[cpu]" in subprocess.run([scripts / "baton", "up"], capture_output=True, text=True).stderr

    run("sh", CHECKOUT / "scripts/install-torch.sh", scripts / "python")
    run(scripts / "pip", "install", f"{wheel}[cpu]")
    run(scripts / "python", "-c", "import baton.models.transformers.model", cwd=tmp_path)
    with baton_up(tmp_path, baton=[scripts / "baton"]) as up:
        run_main_job(up)
        assert [fetch(up.url + path)[0] for path in ("/", "/status/static/main.js")] == [200, 200]


def test_an_install_from_git(tmp_path, scripts):
    run("sh", CHECKOUT / "scripts/install-torch.sh", scripts / "python")
    run(
        scripts / "pip", "install", f"baton-serving[cpu] @ git+file://localhost{quote(str(CHECKOUT))}"
    )  # old pips need a host
    with baton_up(tmp_path, baton=[scripts / "baton"]) as up:
        run_main_job(up)
