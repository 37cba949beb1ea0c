"""One real cluster for all of these tests. Its NPUs are simulated."""

import os
import shutil
import signal
import stat
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from testbed.cluster.cluster import PATIENCE_SECONDS, PODS_PATH, Cluster, paused
from testbed.cluster.go_plugin import start_go_plugin
from testbed.cluster.images import PLUGIN_IMAGE
from testbed.standins.driver import PRESETS, PROJECT
from testbed.standins.process import until
from tests.helpers import stays

GO_MANIFEST = Path(__file__).with_name("go-plugin.yaml")
EARLIER_IMAGE = "localhost/earlier-plugin:test"
WORD = "Ascend910B3"
SMALL = "vir05_1c_16g"
LARGE = "vir10_3c_32g"
PROGRAM_FILES = ("ascend_device_plugin.py", "deviceplugin_pb2.py", "deviceplugin_pb2_grpc.py")


def with_constants(**constants):
    """The command that runs the daemon with shorter timers."""
    lines = [f"import sys; sys.path.insert(0, {str(PROJECT)!r})", "import ascend_device_plugin as plugin"]
    for name, value in constants.items():
        lines += [f"plugin.{name}", f"plugin.{name} = {value}"]  # the first fails if there is no such constant
    return (sys.executable, "-c", "\n".join([*lines, "plugin.run()"]))


LISTING_OFTEN = with_constants(SLOW_POLL_SECONDS=0.5)


def pytest_configure(config):
    config.addinivalue_line("markers", "old_kubelets: depends on the kubelet's version, so CI runs it on old ones too")
    config.addinivalue_line("markers", "docker: depends on the container runtime, so CI runs it under Docker too")


@pytest.fixture(scope="session")
def whole_cluster():
    return Cluster()


@pytest.fixture(scope="session")
def images(whole_cluster):
    """The project's image, also under a second name that stands in for another plugin's."""
    whole_cluster.images.build_python()
    whole_cluster.images.build_plugin(PLUGIN_IMAGE)
    whole_cluster.images.load(PLUGIN_IMAGE)
    whole_cluster.images.load(PLUGIN_IMAGE, EARLIER_IMAGE)


@pytest.fixture
def cluster(whole_cluster):
    """With eight 910B3 chips and the permissions of daemonset.yaml, but no plugin: the node lacks its label."""
    earlier = set(whole_cluster.processes)
    whole_cluster.driver.plug_in(PRESETS["910B"])
    whole_cluster.apply_manifest(PROJECT / "daemonset.yaml")
    yield whole_cluster
    logs = "".join(process.log() for name, process in whole_cluster.processes.items() if name not in earlier)
    print(logs)
    print(whole_cluster.kubectl("get", "pods", "--all-namespaces"))
    kubelet = whole_cluster.processes["kubelet"]
    if kubelet.popen.poll() is not None:
        print(kubelet.log()[-8000:])
    whole_cluster.reset()
    assert "Traceback" not in logs


@pytest.fixture
def go_plugin(cluster):
    """A stand-in for the Go plugin serves the node."""
    with closing(start_go_plugin(cluster)) as plugin:
        yield plugin


@pytest.fixture
def device_nodes():
    """One that all chips share, beyond those that the simulated driver makes. It is /dev/null under another name."""
    path = Path("/dev/hisi_hdc")
    os.mknod(path, stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
    yield
    path.unlink()


def start_soft_slicing_plugin(cluster, directory):
    """Any library will do for libvnpu.so."""
    shutil.copy("/usr/local/Ascend/driver/lib64/common/libc_sec.so", directory / "libvnpu.so")
    (directory / "nodes.yaml").write_text("nodes: [{name: npu-node-a, hami-vnpu-core: true}]")
    flags = [f"--node_config_file={directory}/nodes.yaml", "--check_idle_vnpu_interval=1"]
    return cluster.start_plugin(*flags, HAMI_VNPU_ASSETS_PATH=str(directory))


def run_check(cluster, *flags):
    """What --check prints."""
    check = cluster.launch_plugin("--check", *flags)
    check.wait()
    return check.log()


def identify(cluster, name):
    """What changes if a pod's containers are disturbed. Readiness is left out: a kubelet restart alone flips it."""
    status = cluster.pod(name)["status"]
    containers = status.get("containerStatuses", [])
    return status["phase"], [(c["containerID"], c["restartCount"], "running" in c["state"]) for c in containers]


def expect_env(cluster, ask):
    physical_ids = {chip["uuid"]: str(physical_id) for physical_id, chip in cluster.driver.chips.items()}
    expected = {}
    if ask.uuids:
        expected["ASCEND_VISIBLE_DEVICES"] = ",".join(physical_ids[uuid] for uuid in ask.uuids)
    if ask.template:
        expected["ASCEND_VNPU_SPECS"] = ask.template
    return expected


def assert_right(cluster, name, *asks):
    """Every container of the pod has the chips and the template that were assigned to it, and no others."""
    for index, ask in enumerate(asks):
        assert cluster.read_env(name, f"c{index}") == expect_env(cluster, ask), f"pod {name}, container c{index}"


def assert_runs_right(cluster, name, *asks):
    """Assign a new pod, and see it start with what was assigned."""
    cluster.assign(name, *asks)
    assert_right(cluster, name, *asks)


def run_to_completion(cluster, name, ask):
    pod = cluster.make_pod(name, ask)
    pod["spec"]["restartPolicy"] = "Never"
    pod["spec"]["containers"][0]["command"] = ["env"]
    cluster.create_pod(pod)
    until(lambda: cluster.phase(name) == "Succeeded", PATIENCE_SECONDS, every=0.1)


def start_cleaning_plugin(cluster, *flags):
    return cluster.start_plugin("--check_idle_vnpu_interval=1", *flags, command=LISTING_OFTEN)


def leak_vnpu(cluster, physical_id, used=0):
    """A pod ends, and the runtime leaves its vNPU behind. Returns that vNPU's ID."""
    name = f"leaking-{physical_id}"
    assert_runs_right(cluster, name, cluster.ask(physical_id, template=SMALL))
    leaked = cluster.driver.create_vnpu(physical_id, SMALL, used)
    cluster.delete_pod(name)
    return leaked


def wait_for_a_leak_to_go(cluster, physical_id):
    """By then, every vNPU that was there before has been judged more often than this one."""
    leaked = leak_vnpu(cluster, physical_id)
    until(lambda: leaked not in cluster.driver.vnpus(), PATIENCE_SECONDS, every=0.1)


def replace_by_force(cluster, pod):
    cluster.api("DELETE", f"{PODS_PATH}/{pod['metadata']['name']}?gracePeriodSeconds=0")
    cluster.create_pod(pod)


def scheduled_earlier(pod, seconds=60):
    """A plugin that guesses by bind time takes this pod first."""
    pod["metadata"]["annotations"]["hami.io/bind-time"] = str(int(time.time()) - seconds)
    return pod


def wait_for_admission_to_begin(cluster, name):
    until(lambda: name in cluster.list_device_ids(), every=0.05)


def count_registrations(plugin):
    return plugin.log().count("with the kubelet\n")


def wait_for_registrations_to_end(plugin):
    """From 1.25, the end of a plugin's earlier stream costs it its new registration, so that it needs a further one."""

    def has_rested():
        registrations = count_registrations(plugin)
        return stays(lambda: count_registrations(plugin) == registrations, 1)

    until(has_rested)


def restart_kubelet_with_plugin_first(cluster, *flags):
    """The new kubelet learns of its pods only once the plugin is back, so that no test depends on who is quicker."""
    registrations = count_registrations(cluster.plugin)
    with paused(cluster.processes["kube-apiserver"]):
        cluster.restart_kubelet(*flags)
        until(lambda: count_registrations(cluster.plugin) > registrations, PATIENCE_SECONDS)


def reboot(cluster, plugin):
    """Neither the kubelet nor the plugin is back yet."""
    cluster.stop("kubelet")
    plugin.stop(signal.SIGKILL)
    cluster.kill_containers()


def has_restarted(cluster, name, container):
    status = cluster.container_status(name, container)
    return status.get("restartCount", 0) > 0 and "running" in status["state"]  # a new kubelet first reports none


def read_waiting_reason(cluster, name, container="c0"):
    return cluster.container_status(name, container).get("state", {}).get("waiting", {}).get("reason")


def crash_container(cluster, name, container):
    """Kill a container for the first time, and wait until the kubelet has started it again."""
    cluster.kill_container(name, container)
    until(lambda: has_restarted(cluster, name, container), PATIENCE_SECONDS, every=0.2)
