"""A chip that is withheld takes no new pod, and its pods live through a restart of the kubelet.

A restarted kubelet kills a pod with a finished NPU init container, if one of its devices is then unhealthy or gone.
"""

import json

import pytest

from testbed.cluster.cluster import NODE, PATIENCE_SECONDS
from testbed.standins.process import until
from tests.e2e.conftest import (
    LARGE,
    SMALL,
    WORD,
    assert_runs_right,
    identify,
    restart_kubelet_with_plugin_first,
    with_constants,
)

STANDALONE_WORD = "Ascend910"
REPORTING_OFTEN = with_constants(REPORT_SECONDS=2)  # each report also reads the cordon


@pytest.fixture
def node_config(tmp_path):
    path = tmp_path / "nodes.yaml"
    path.write_text("nodes: []")
    return path


def configure(node_config, **settings):
    draft = node_config.with_suffix(".new")
    draft.write_text(json.dumps({"nodes": [{"name": NODE, **settings}]}))
    draft.rename(node_config)


def withhold(cluster, node_config, reason, *physical_ids):
    if reason == "cordon":
        cluster.annotate_node({"ascend-device-plugin/cordon": ",".join(map(str, physical_ids))})
    else:
        configure(node_config, filterDevices={"uuid": [cluster.driver.uuid(each) for each in physical_ids]})


def count_for_scheduler(cluster, physical_id):
    return sum(entry["count"] for entry in cluster.report() if entry["id"] == cluster.driver.uuid(physical_id))


def list_chips_held(cluster, name):
    return {int(device_id.rpartition("-")[2]) for device_id in cluster.list_device_ids()[name]}


@pytest.mark.parametrize("reason", ["cordon", "filter"])
def test_under_a_scheduler_a_withheld_chips_pod_runs_on_and_a_new_one_is_refused(cluster, node_config, reason):
    cluster.start_plugin(f"--node_config_file={node_config}", command=REPORTING_OFTEN)
    assert_runs_right(cluster, "job", cluster.ask(2, template=SMALL, init=True), cluster.ask(2, template=SMALL))
    before = identify(cluster, "job")
    # An older kubelet may have given the pod a device ID of another chip.
    (device_id,) = cluster.list_device_ids()["job"]
    (named,) = [each for each in cluster.driver.chips if device_id.startswith(cluster.driver.uuid(each))]
    withhold(cluster, node_config, reason, *{2, named})
    until(lambda: count_for_scheduler(cluster, 2) == 0, 60, every=0.2)

    restart_kubelet_with_plugin_first(cluster)
    free = min(cluster.driver.chips.keys() - {2, named})
    assert_runs_right(cluster, "elsewhere", cluster.ask(free))  # by now the kubelet has admitted the older pod again
    assert identify(cluster, "job") == before
    cluster.assign("refused", cluster.ask(2, template=LARGE))
    assert reason in cluster.wait_for_pod("refused")["message"]
    assert count_for_scheduler(cluster, 2) == 0


def test_pod_runs_on_when_the_count_of_containers_per_chip_falls_below_its_device_ids(cluster, node_config):
    cluster.start_plugin(f"--node_config_file={node_config}")
    ask = cluster.ask(2, template=SMALL)
    assert_runs_right(cluster, "job", ask._replace(init=True), ask, ask, ask)
    before = identify(cluster, "job")
    beyond_the_count = [each for each in cluster.list_device_ids()["job"] if not each.endswith("-0")]
    assert beyond_the_count
    configure(node_config, vDeviceCount=1)
    until(lambda: count_for_scheduler(cluster, 2) == 1, 60, every=0.2)
    until(lambda: cluster.allocatable(WORD) == 8 + len(beyond_the_count), every=0.1)

    restart_kubelet_with_plugin_first(cluster)
    assert_runs_right(cluster, "elsewhere", cluster.ask(7))  # by now the kubelet has admitted the older pod again
    assert identify(cluster, "job") == before
    cluster.delete_pod("job")
    until(lambda: cluster.allocatable(WORD) == 8, PATIENCE_SECONDS, every=0.1)


@pytest.mark.parametrize("reason", ["cordon", "filter"])
def test_in_standalone_mode_a_withheld_chip_stays_healthy_only_while_its_pod_runs(cluster, node_config, reason):
    cluster.start_plugin("--standalone", f"--node_config_file={node_config}", command=REPORTING_OFTEN)
    cluster.assign("job", cluster.ask(0, init=True), cluster.ask(0), lock=False, assigned=False)
    assert cluster.wait_for_pod("job")["phase"] == "Running"
    before = identify(cluster, "job")
    (held,) = list_chips_held(cluster, "job")
    withheld = {held, (held + 1) % 8}
    withhold(cluster, node_config, reason, *withheld)
    until(lambda: cluster.allocatable(STANDALONE_WORD) < 8, 60, every=0.1)

    restart_kubelet_with_plugin_first(cluster)
    cluster.assign("the-rest", cluster.ask(*range(6)), lock=False, assigned=False)
    assert cluster.wait_for_pod("the-rest")["phase"] == "Running"  # by now it has admitted the older pod again
    assert identify(cluster, "job") == before
    assert list_chips_held(cluster, "the-rest") == cluster.driver.chips.keys() - withheld

    cluster.delete_pod("job")
    cluster.assign("refused", cluster.ask(0), lock=False, assigned=False)
    assert cluster.wait_for_pod("refused").get("reason") in ("UnexpectedAdmissionError", "OutOfhuawei.com/Ascend910")
    until(lambda: cluster.allocatable(STANDALONE_WORD) == 6, every=0.1)
