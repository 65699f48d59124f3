"""The workflow and the scripts. Stand-ins that record their calls take the place of Docker, kind and pip."""

import shutil
import subprocess

import pytest

from tests.support.tools import ROOT, tool


@pytest.fixture
def run(tmp_path):
    """Run a script of a scratch checkout, with only the stand-ins and basic utilities on PATH."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (programs := tmp_path / "bin").mkdir()
    (calls := tmp_path / "calls").touch()
    for utility in ("cat", "cut", "dirname", "grep", "mkdir"):
        (programs / utility).symlink_to(shutil.which(utility))

    def run(script, *arguments, **stand_ins):
        for name, body in stand_ins.items():
            (programs / name).write_text(f'#!/bin/sh\necho "{name} $*" >>"{calls}"\n{body}\n')
            (programs / name).chmod(0o755)
        command, environment = [tmp_path / "scripts" / script, *arguments], {"PATH": str(programs)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result, calls.read_text().splitlines()

    return run


def test_the_workflow_passes_actionlint():
    result = subprocess.run([tool("actionlint"), ROOT / ".github/workflows/ci.yaml"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_kind_names_what_is_missing_before_it_does_anything(run):
    result, calls = run("kind.sh", docker="", git="", kubectl="")
    assert (result.returncode, result.stderr, calls) == (1, "make kind needs these on PATH: kind helm\n", [])


def test_kind_installs_the_images_it_loaded_and_tests_its_own_cluster(run, tmp_path):
    docker = '[ "$1" != image ] || echo sha256:0123456789abcdef'
    result, calls = run(
        "kind.sh", docker=docker, git=': >"$3"', kind="", kubectl="", helm="", make='echo "on $KUBECONFIG"'
    )
    assert f"on {tmp_path}/.tools/kind.kubeconfig" in result.stdout
    steps = [
        "kind create cluster",
        "load docker-image --name baton localhost/baton:base-0123456789ab",
        "load docker-image --name baton localhost/baton:cpu-0123456789ab",
        "image.tag=base-0123456789ab,workerImage.tag=cpu-0123456789ab",
        "kubectl apply -f examples/kind.yaml",
        "load docker-image --name baton localhost/baton:previous",
        "make e2e",
    ]
    assert [step for call in calls for step in steps if step in call] == steps


def test_kind_stops_at_a_failed_build(run):
    result, calls = run("kind.sh", docker='[ "$1" != build ]', git="", kind="", kubectl="", helm="", make="")
    assert result.returncode == 1
    assert calls[-1].startswith("docker build")


@pytest.mark.parametrize(
    ("system", "fails", "last_call"),
    [
        ("Linux", "nothing", "python -c import"),
        ("Linux", "*find_spec*", "python -m pip install torch==2.13.0+cpu"),
        ("Linux", "*find_spec*|*--dry-run*", "python -m pip install --index-url"),
        ("Darwin", "*find_spec*", "python -m pip install torch==2.13.0\n"),
    ],
    ids=["installed", "pip has it", "pip lacks it", "macOS"],
)
def test_torch_is_installed_once_and_for_the_cpu(run, system, fails, last_call):
    result, calls = run(
        "install-torch.sh", "python", python=f'case "$*" in {fails}) exit 1; esac', uname=f"echo {system}"
    )
    assert result.returncode == 0
    assert f"{calls[-1]}\n".startswith(last_call)
