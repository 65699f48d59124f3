import pytest
import yaml

from tests.operator.harness import variables
from tests.support.apiserver import CHART, Refused, Tools


@pytest.fixture
def helm(tmp_path):
    return Tools(tmp_path / "no-cluster", tmp_path).helm


def template(helm, *values):
    text = helm("template", "baton", CHART, "--kube-version=1.34.0", *(f"--set={value}" for value in values))
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def test_the_chart_lints(helm):
    assert "0 chart(s) failed" in helm("lint", "--strict", "--kube-version=1.34.0", CHART)


def test_each_blank_of_the_worker_image_comes_from_the_image(helm):
    found = variables(
        template(helm, "image.repository=r", "image.pullPolicy=Never", "workerImage.tag=cuda")["Deployment"]
    )
    assert (found["BATON_IMAGE"], found["BATON_WORKER_IMAGE"]) == ("r:dev", "r:cuda")
    assert found["BATON_WORKER_IMAGE_PULL_POLICY"] == "Never"


def test_a_namespaced_release_has_no_rights_in_the_cluster(helm):
    objects = template(helm, "watchNamespace=team", "installCRD=false", "nodeSelector.pool=system")
    assert set(objects) == {"ServiceAccount", "Role", "RoleBinding", "Deployment"}
    assert objects["Role"]["metadata"]["namespace"] == "team"
    assert objects["Deployment"]["spec"]["template"]["spec"]["nodeSelector"] == {"pool": "system"}


def test_a_misspelt_value_is_refused(helm):
    with pytest.raises(Refused, match="workerimage"):
        template(helm, "workerimage.tag=cuda")
