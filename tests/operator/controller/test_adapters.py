"""How a list of adapters reaches running pods."""

import json

import pytest

from tests.operator.harness import main_container, variables
from tests.operator.resources.test_render import spec_of
from tests.support.apiserver import Refused
from tests.support.waiting import eventually

SQL = {"name": "sql", "source": "owner/sql"}


def test_an_edit_changes_the_mounted_list_and_no_deployment(operator, namespace):
    def listed():
        return json.loads(namespace.get("configmaps/smollm-live")["data"]["adapters.json"])

    def generations():
        return {name: each["metadata"]["generation"] for name, each in namespace.all("deployments").items()}

    revision, before = namespace.serving_pool(), generations()
    assert namespace.edit(model={"adapters": [SQL]})["revision"] == revision and listed() == [SQL]
    worker = namespace.get(f"deployments/smollm-decode-{revision}")
    (volume,) = (each for each in worker["spec"]["template"]["spec"]["volumes"] if each["name"] == "live")
    (mount,) = (each for each in main_container(worker)["volumeMounts"] if each["name"] == volume["name"])
    assert volume["configMap"]["name"] == "smollm-live"
    assert variables(worker)["BATON_ADAPTERS_FILE"] == mount["mountPath"] + "/adapters.json"
    namespace.kubectl("delete", "configmap", "smollm-live")
    eventually(lambda: "smollm-live" in namespace.all("configmaps"))
    assert namespace.edit(model={"adapters": None})["revision"] == revision and listed() == []
    assert generations() == before


@pytest.mark.parametrize(
    "adapters", [[SQL, SQL], [{"name": "sql"}], [SQL | {"name": "a b"}], [SQL | {"source": "redis://host/name"}]]
)
def test_the_api_server_and_the_command_refuse_the_same(namespace, adapters):
    with pytest.raises(Refused, match="adapters"):
        namespace.create(model={"source": "m", "adapters": adapters})
    with pytest.raises(ValueError, match="adapters"):
        spec_of(model={"source": "m", "adapters": adapters})
