"""Pods that were written for Huawei's plugin or a managed cloud's, placed by the real scheduler in standalone mode."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import yaml

from testbed.cluster.cluster import NODE, NODE_PATH, PATIENCE_SECONDS, PODS_PATH
from testbed.cluster.live_schedulers import load_example_pod
from testbed.standins.driver import DRIVER_VERSION, PRESETS, PROJECT
from testbed.standins.process import until
from testbed.standins.scheduler import IMAGE
from tests.e2e.daemonsets import read_plugin_logs, wait_for_no_plugin, wait_for_rollout
from tests.e2e.test_standalone import explain_pending, find_modules, read_chips

CHART = PROJECT / "charts/ascend-device-plugin"
NAME = "standalone"
HUAWEIS_RESOURCE = "huawei.com/Ascend910"
LABELS_OF_A_910B3 = {
    "accelerator": "huawei-Ascend910",
    "node.kubernetes.io/npu.chip.name": "910B3",
    "huawei.com/npu.chip.name": "910B3",
    "huawei.com/driver.version": DRIVER_VERSION,
    "huawei.com/npu.driver.version": DRIVER_VERSION,
    "mind-cluster/npu-chip-memory": "64G",
    "huawei.com/npu.chip.memory": "64G",
}
USUAL_MOUNTS = [
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/etc/ascend_install.info",
    "/usr/local/Ascend/driver/version.info",
    "/usr/local/Ascend/driver/lib64/",
]
FILES_FOR_JOBS = ["/etc/hccn.conf", "/usr/local/Ascend/driver/tools/hccn_tool", "/var/queue_schedule/marker"]


@pytest.fixture
def install(cluster, images):
    """Installs the chart in standalone mode with these values, and waits for the chips."""

    def install_chart(**values):
        names = {"daemonSet": {"name": NAME}, "rbac": {"name": NAME}, "serviceAccount": {"name": NAME}}
        settings = {"standalone": True, "nodeSelector": {"ascend": None}, **names, **values}
        cluster.helm("install", NAME, CHART, "--namespace=kube-system", "--values=-", stdin=json.dumps(settings))
        wait_for_rollout(cluster, name=NAME)
        common_word = values.get("resourceName", HUAWEIS_RESOURCE).partition("/")[2]
        until(lambda: cluster.allocatable(common_word) == len(cluster.driver.chips), PATIENCE_SECONDS, every=0.1)

    no_labels = {"metadata": {"labels": dict.fromkeys(LABELS_OF_A_910B3)}}
    cluster.api("PATCH", NODE_PATH, no_labels)
    yield install_chart
    print(read_plugin_logs(cluster))
    cluster.kubectl("delete", "deployment,job", "--all")
    cluster.helm("uninstall", NAME, "--namespace=kube-system", "--ignore-not-found")
    wait_for_no_plugin(cluster)
    cluster.api("PATCH", NODE_PATH, no_labels)


@pytest.fixture
def put_on_host():
    """Makes files that each hold their own path."""
    made = []

    def write_files(*names):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{path}\n")
            path.chmod(0o755)
            made.append(path)

    yield write_files
    for path in made:
        path.unlink()


def submit(cluster, name, chip_count, resource=HUAWEIS_RESOURCE, mounts=(), **spec):
    pod = load_example_pod("pod-standalone.yaml", name)
    volumes = {f"host-{number}": path for number, path in enumerate(mounts)}
    pod["spec"].update(spec, volumes=[{"name": key, "hostPath": {"path": path}} for key, path in volumes.items()])
    pod["spec"]["terminationGracePeriodSeconds"] = 0
    (container,) = pod["spec"]["containers"]
    container["resources"]["limits"] = {resource: str(chip_count)}
    container["volumeMounts"] = [{"name": key, "mountPath": path} for key, path in volumes.items()]
    cluster.create_pod(pod)


def read_labels(cluster):
    return cluster.node()["metadata"]["labels"]


@pytest.mark.parametrize(("chips", "common_word"), [("910B", "ascend-1980"), ("310P Duo", "ascend-310")])
def test_pod_that_asks_for_a_clouds_resource_name_runs(cluster, install, chips, common_word):
    cluster.driver.plug_in(PRESETS[chips])
    resource = f"huawei.com/{common_word}"
    submit(cluster, "job", 2, resource)
    assert f"Insufficient {resource}" in until(lambda: explain_pending(cluster, "job"))
    install(resourceName=resource)
    given = read_chips(cluster, "job")
    assert set(cluster.list_device_ids()["job"]) == {f"{common_word}-{physical_id}" for physical_id in given}
    assert len(given & cluster.driver.chips.keys()) == 2
    allocatable = cluster.node()["status"]["allocatable"]
    assert [name for name, count in allocatable.items() if "huawei.com/" in name and count != "0"] == [resource]


def test_pod_that_selects_huaweis_labels_runs(cluster, install):
    submit(cluster, "job", 1, nodeSelector=LABELS_OF_A_910B3)
    until(lambda: explain_pending(cluster, "job"))
    install()
    assert len(read_chips(cluster, "job")) == 1


def test_our_labels_follow_a_driver_upgrade_and_other_peoples_stay(cluster, install):
    cluster.kubectl("label", "node", NODE, "accelerator=set-before")
    install()
    until(lambda: read_labels(cluster).get("huawei.com/npu.driver.version") == DRIVER_VERSION, every=0.2)
    cluster.kubectl("label", "node", NODE, "--overwrite", "huawei.com/npu.chip.memory=set-after")

    cluster.driver.set_driver(version="26.0.1")
    cluster.kubectl("delete", "pod", "--namespace=kube-system", f"--selector=app.kubernetes.io/instance={NAME}")
    until(lambda: read_labels(cluster)["huawei.com/npu.driver.version"] == "26.0.1", PATIENCE_SECONDS, every=0.2)
    assert {key: read_labels(cluster)[key] for key in LABELS_OF_A_910B3} == {
        **LABELS_OF_A_910B3,
        "accelerator": "set-before",
        "huawei.com/npu.chip.memory": "set-after",
        "huawei.com/driver.version": "26.0.1",
        "huawei.com/npu.driver.version": "26.0.1",
    }


@pytest.mark.parametrize("values", [{}, {"mountDriver": False}], ids=["with our mounts", "without them"])
def test_pod_that_mounts_the_driver_itself_runs(cluster, install, put_on_host, values):
    files = ["/usr/local/dcmi/marker", *USUAL_MOUNTS[1:4]]
    put_on_host(*files)
    install(**values)
    submit(cluster, "job", 1, mounts=USUAL_MOUNTS)
    submit(cluster, "no-mounts", 1)
    (chip,) = read_chips(cluster, "job")
    assert cluster.kubectl("exec", "job", "--", "cat", *files).split() == files
    cluster.kubectl("exec", "job", "--", "ls", f"/dev/davinci{chip}", f"{USUAL_MOUNTS[4]}driver/libdcmi.so")

    read_chips(cluster, "no-mounts")
    mount_points = cluster.kubectl("exec", "no-mounts", "--", "cut", "-d", " ", "-f2", "/proc/mounts").split()
    usual = {os.path.normpath(path) for path in USUAL_MOUNTS}
    assert usual.intersection(mount_points) == (set() if values else usual)


def assert_starts_at_the_first_try(cluster, name):
    list_errors = partial(cluster.events, "Failed", about=name)
    until(lambda: cluster.phase(name) != "Pending" or list_errors(), PATIENCE_SECONDS, every=0.1)
    assert (list_errors(), cluster.phase(name)) == ([], "Running")


def mount_volumes(pod, volumes, **options):
    """`volumes` gives a volume's source for each path in the container."""
    names = {path: f"volume-{number}" for number, path in enumerate(volumes)}
    pod["spec"]["volumes"] = [{"name": names[path], **source} for path, source in volumes.items()]
    pod["spec"]["containers"][0]["volumeMounts"] = [
        {"name": names[path], "mountPath": path, **options} for path in names
    ]


@pytest.mark.docker
@pytest.mark.parametrize("mode", [[], ["--standalone"]], ids=["scheduler", "standalone"])
def test_pods_own_mounts_win_over_ours(cluster, put_on_host, tmp_path, mode):
    put_on_host("/usr/local/dcmi/marker", "/etc/hccn.conf", *USUAL_MOUNTS[1:4])
    (tmp_path / "hccn.conf").write_text("own")
    # With more than twelve mounts, containerd's sorting no longer keeps two of one path in their order.
    padding = {f"/data/{number}": {"emptyDir": {}} for number in range(10)}
    volumes_by_pod = {
        "own-file": {"/etc/hccn.conf": {"hostPath": {"path": str(tmp_path / "hccn.conf")}}, **padding},
        "own-directory": {"/usr/local/bin": {"emptyDir": {}}},
        "own-driver": {path: {"hostPath": {"path": path}} for path in USUAL_MOUNTS},
        "plain": {},
    }
    cluster.start_plugin(*mode, "--pass_device_specs")
    for physical_id, (name, volumes) in enumerate(volumes_by_pod.items()):
        pod = cluster.make_pod(name, cluster.ask(physical_id), assigned=not mode)
        pod["spec"]["restartPolicy"] = "Never"
        mount_volumes(pod, volumes, readOnly=True)
        cluster.create_pod(pod)
    for name in volumes_by_pod:
        assert_starts_at_the_first_try(cluster, name)

    script = "cat /etc/hccn.conf; echo; ls /usr/local/bin"
    seen = {name: cluster.kubectl("exec", name, "--", "sh", "-c", script).split() for name in volumes_by_pod}
    assert seen == {
        "own-file": ["own", "npu-smi"],
        "own-directory": ["/etc/hccn.conf"],
        "own-driver": ["/etc/hccn.conf", "npu-smi"],
        "plain": ["/etc/hccn.conf", "npu-smi"],
    }


def test_container_gets_the_files_that_jobs_across_nodes_need(cluster, install, put_on_host):
    put_on_host(*FILES_FOR_JOBS, "/usr/local/sbin/npu-smi")
    install()
    submit(cluster, "job", 1)
    read_chips(cluster, "job")
    inside = [*FILES_FOR_JOBS, "/usr/local/bin/npu-smi"]
    assert cluster.kubectl("exec", "job", "--", "cat", *inside).split() == [*FILES_FOR_JOBS, "/usr/local/sbin/npu-smi"]
    for path in inside:
        with pytest.raises(RuntimeError, match="Read-only file system"):
            cluster.kubectl("exec", "job", "--", "touch", path)


def test_910c_pods_get_whole_modules_or_an_event(cluster, install):
    cluster.driver.plug_in(PRESETS["910C"][:8])
    install()
    submit(cluster, "three", 3)
    three = read_chips(cluster, "three")
    submit(cluster, "four", 4)
    assert (len(find_modules(three)), len(find_modules(read_chips(cluster, "four")))) == (2, 2)
    submit(cluster, "one", 1)
    for name in ("three", "one"):
        assert len(until(partial(cluster.events, "ModuleSplit", about=name), PATIENCE_SECONDS, every=0.2)) == 1
    assert cluster.events("ModuleSplit", about="four") == []


def test_more_than_eight_of_sixteen_chips_come_in_pairs(cluster, install):
    cluster.driver.plug_in(PRESETS["910B Box16"])
    install()
    for chip_count in (10, 12):
        submit(cluster, "job", chip_count)
        chips = read_chips(cluster, "job")
        first_ring = {physical_id for physical_id in chips if physical_id < 8}
        assert len(chips) == chip_count
        assert chips - first_ring == {physical_id + 8 for physical_id in first_ring}
        cluster.delete_pod("job")


def apply_example(cluster, name):
    """With the test cluster's one image, which has no vLLM or PyTorch: each pod prints its env and waits."""
    path = PROJECT / "examples" / name
    assert "server dry run" in cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", path)
    objects = list(yaml.safe_load_all(path.read_text()))
    (workload,) = [item for item in objects if item["kind"] in ("Deployment", "Job")]
    workload["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 0
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    container.update(image=IMAGE, command=["sh", "-c", "env; exec sleep 2147483647"], args=[])
    cluster.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))


def list_pod_names(cluster, selector, *, placed=True):
    pods = cluster.api("GET", f"{PODS_PATH}?labelSelector={selector}")["items"]
    return [pod["metadata"]["name"] for pod in pods if bool(pod["spec"].get("nodeName")) == placed]


def test_examples_are_admitted(cluster, install, put_on_host):
    """This cluster has one node. So the job's second pod must wait, although chips are free for it."""
    cluster.driver.plug_in(PRESETS["910B Box16"])
    put_on_host("/etc/hccn.conf")
    install()
    apply_example(cluster, "job-two-nodes.yaml")
    (first,) = until(lambda: list_pod_names(cluster, "job-name=two-nodes"), every=0.1)
    assert len(read_chips(cluster, first)) == 8
    assert cluster.kubectl("exec", first, "--", "hostname").strip() in ("two-nodes-0", "two-nodes-1")
    compile(cluster.kubectl("exec", first, "--", "cat", "/job/sum.py"), "sum.py", "exec")
    assert cluster.kubectl("exec", first, "--", "cat", "/etc/hccn.conf") == "/etc/hccn.conf\n"
    (second,) = until(lambda: list_pod_names(cluster, "job-name=two-nodes", placed=False), every=0.1)
    assert "anti-affinity" in until(lambda: explain_pending(cluster, second), every=0.1)

    apply_example(cluster, "vllm-server.yaml")
    (server,) = until(lambda: list_pod_names(cluster, "app=vllm-server"), every=0.1)
    assert len(read_chips(cluster, server) - read_chips(cluster, first)) == 2
    cluster.kubectl("delete", "service/vllm-server", "service/two-nodes", "configmap/two-nodes")
