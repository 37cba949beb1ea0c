"""The image and the manifests, used as their users do."""

import re

import pytest
import yaml

from testbed.cluster import NODE
from testbed.driver import PROJECT
from testbed.process import run, until
from tests.e2e.conftest import GO_MANIFEST, WORD, identify

IMAGE, EARLIER_IMAGE = "localhost/ascend-device-plugin:latest", "localhost/earlier-plugin:test"
DAEMONSET = ["--namespace=kube-system", "daemonset/hami-ascend-device-plugin"]
CONFIGMAPS = ("hami-scheduler-device", "hami-device-node-config")
MANIFESTS = [path for path in sorted(PROJECT.glob("examples/*.yaml")) if "\napiVersion: v1" in "\n" + path.read_text()]


@pytest.fixture(scope="module")
def images(whole_cluster):
    whole_cluster.images.build_python()
    whole_cluster.images.build_plugin(IMAGE)
    whole_cluster.images.load(IMAGE)
    run("ctr", "-n", "k8s.io", "images", "tag", IMAGE, EARLIER_IMAGE)


@pytest.fixture
def labelled(cluster, images):
    cluster.kubectl("delete", "-f", PROJECT / "daemonset.yaml")
    cluster.kubectl("label", "node", NODE, "ascend=on")
    yield cluster
    print(cluster.kubectl("logs", "--namespace=kube-system", "--selector=hami.io/webhook", "--tail=-1"))
    cluster.kubectl("label", "node", NODE, "ascend-")
    cluster.kubectl("delete", "--cascade=foreground", *DAEMONSET)
    cluster.kubectl("delete", "configmap", "--namespace=kube-system", "--ignore-not-found", *CONFIGMAPS)


def roll_out_and_run_a_pod(cluster, physical_id):
    cluster.kubectl("rollout", "status", "--timeout=120s", *DAEMONSET)
    until(lambda: "registered" in cluster.kubectl("logs", *DAEMONSET), every=0.5)
    until(lambda: cluster.allocatable(WORD) == 32)
    cluster.assign(f"on-{physical_id}", cluster.driver.ask(physical_id))
    assert cluster.read_env(f"on-{physical_id}") == {"ASCEND_VISIBLE_DEVICES": str(physical_id)}
    return identify(cluster, f"on-{physical_id}")


def test_apply_then_update_reconfigure_and_check(labelled):
    cluster, key_of_hami_240 = labelled, f"--from-file=ascend-config.yaml={PROJECT}/config.yaml"
    cluster.kubectl("create", "configmap", "--namespace=kube-system", CONFIGMAPS[0], key_of_hami_240)
    cluster.kubectl("apply", "-f", PROJECT / "daemonset.yaml")
    first = roll_out_and_run_a_pod(cluster, 0)
    cluster.kubectl("rollout", "restart", *DAEMONSET)
    roll_out_and_run_a_pod(cluster, 1)

    report = cluster.kubectl("exec", *DAEMONSET, "--", "ascend-device-plugin", "--check")
    assert re.search(r"^1 .* healthy .* 1/4 +default/on-1/c0", report, re.MULTILINE)
    assert re.findall(r"^(?:warn|fail) (\w+)", report, re.MULTILINE) == ["scheduler", "runtime"]

    node_config = (PROJECT / "examples/node-config.yaml").read_text()
    cluster.kubectl("apply", "-f", "-", stdin=node_config)
    until(lambda: cluster.allocatable(WORD) == 80, 120)
    cluster.kubectl("apply", "-f", "-", stdin=node_config.replace("vDeviceCount: 10", "vDeviceCount: ten"))
    until(lambda: "ConfigRejected" in cluster.kubectl("describe", "node"), 120, every=0.5)
    assert (cluster.allocatable(WORD), identify(cluster, "on-0")) == (80, first)


def test_image_swap_then_our_manifest_then_rollback_disturb_no_pod(labelled):
    """The Go plugin's own image cannot be had here, so ours under another name stands in for it."""
    cluster = labelled
    cluster.kubectl(
        "apply", "-f", PROJECT / "examples/volcano-configmap.yaml", "-f", PROJECT / "examples/node-config.yaml"
    )
    cluster.kubectl("apply", "-f", GO_MANIFEST)
    first = roll_out_and_run_a_pod(cluster, 0)
    cluster.kubectl("set", "image", *DAEMONSET, f"device-plugin={IMAGE}")
    roll_out_and_run_a_pod(cluster, 1)
    assert "ok   config" in cluster.kubectl("exec", *DAEMONSET, "--", "ascend-device-plugin", "--check")
    cluster.kubectl("delete", "configmap", "--namespace=kube-system", CONFIGMAPS[1])
    cluster.kubectl("apply", "-f", PROJECT / "daemonset.yaml")
    roll_out_and_run_a_pod(cluster, 2)
    cluster.kubectl("apply", "-f", PROJECT / "examples/node-config.yaml", "-f", GO_MANIFEST)
    roll_out_and_run_a_pod(cluster, 3)
    assert identify(cluster, "on-0") == first


def test_api_server_accepts_each_example(cluster):
    assert len(MANIFESTS) == 8
    for path in MANIFESTS:
        assert "server dry run" in cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", path)


def test_role_adds_only_events_to_the_go_plugins():
    ours, gos = (
        next(document["rules"] for document in yaml.safe_load_all(path.read_text()) if "rules" in document)
        for path in (PROJECT / "daemonset.yaml", GO_MANIFEST)
    )
    assert ours == [*gos, {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}]
