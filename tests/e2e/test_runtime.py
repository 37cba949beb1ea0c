"""daemonset-standalone.yaml, as shipped, on a node whose default runtime is the real Ascend Docker Runtime.

Set ASCEND_RUNTIME_DIRECTORY to a directory that holds ascend-docker-runtime, ascend-docker-hook, ascend-docker-cli
and base.list.
"""

import os
import re
import shutil
import stat
from pathlib import Path

import pytest

from testbed.cluster.cluster import PATIENCE_SECONDS
from testbed.cluster.live_schedulers import load_example_pod
from testbed.standins.driver import PROJECT
from testbed.standins.process import run, until
from tests.e2e.daemonsets import wait_for_no_plugin

pytestmark = pytest.mark.skipif(
    not os.environ.get("ASCEND_RUNTIME_DIRECTORY"), reason="set ASCEND_RUNTIME_DIRECTORY to the runtime's directory"
)

MANIFEST = PROJECT / "daemonset-standalone.yaml"
IN_PLUGIN = ["exec", "--namespace=kube-system", "daemonset/ascend-device-plugin-standalone", "--"]
RUNTIME_HOME = Path("/usr/local/Ascend/Ascend-Docker-Runtime")
MOUNT_LISTS = Path("/etc/ascend-docker-runtime.d")
LOADER_CONFIG = Path("/etc/ld.so.conf.d/ascend.conf")
AS_DEFAULT_RUNTIME = f"""
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "ascend"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.ascend]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{RUNTIME_HOME}/ascend-docker-runtime" }}
"""

DRIVER = "/usr/local/Ascend/driver"
LIBRARY = f"{DRIVER}/lib64/driver/libdcmi.so"
NPU_SMI = "/usr/local/bin/npu-smi"
SBIN_NPU_SMI = "/usr/local/sbin/npu-smi"
HOST_FILES = [  # each holds its own path
    NPU_SMI,
    f"{DRIVER}/include/dsmi_common_interface.h",
    f"{DRIVER}/tools/hccn_tool",
    f"{DRIVER}/version.info",
    "/etc/ascend_install.info",
    "/etc/hccn.conf",
    "/usr/local/dcmi/dcmi_interface_api.h",
    "/var/queue_schedule/config",
]
USUAL_POD_MOUNTS = ["/usr/local/dcmi", NPU_SMI, "/etc/ascend_install.info", "/etc/hccn.conf"]
SHARED_DEVICES = {"davinci_manager", "devmm_svm", "hisi_hdc"}


def restart_containerd(cluster):
    cluster.stop("containerd")
    cluster.start("containerd")
    cluster.processes["containerd"].wait_for_log("successfully booted")  # or the kubelet would exit
    cluster.restart_kubelet()


@pytest.fixture(scope="module", params=["legacy", "cdi"])
def injection_mode(whole_cluster, images, request):
    """Installs the runtime as its installer does, with either value of --injection-mode."""
    shutil.copytree(os.environ["ASCEND_RUNTIME_DIRECTORY"], RUNTIME_HOME)
    (RUNTIME_HOME / "ascend_docker_runtime_install.info").write_text(f"injection-mode={request.param}\n")
    MOUNT_LISTS.mkdir()
    shutil.copy(RUNTIME_HOME / "base.list", MOUNT_LISTS)
    LOADER_CONFIG.write_text(f"{DRIVER}/lib64/common\n{DRIVER}/lib64/driver\n")
    run("ldconfig", "-X")
    os.chmod("/run", 0o755)  # as on a host; a new tmpfs is writable by everyone, which the runtime refuses
    config = whole_cluster.directory / "containerd.toml"
    plain_config = config.read_text()
    config.write_text(plain_config + AS_DEFAULT_RUNTIME)
    restart_containerd(whole_cluster)
    yield request.param
    until(lambda: not run("ctr", "-n", "k8s.io", "tasks", "list", "-q"), PATIENCE_SECONDS, every=0.5)
    config.write_text(plain_config)
    restart_containerd(whole_cluster)
    LOADER_CONFIG.unlink()
    run("ldconfig", "-X")
    shutil.rmtree(MOUNT_LISTS)
    shutil.rmtree(RUNTIME_HOME)


@pytest.fixture
def host_files(device_nodes):
    """What a driver's installer leaves, beside the simulated library."""
    os.mknod("/dev/devmm_svm", stat.S_IFCHR | 0o666, os.stat("/dev/null").st_rdev)
    for path in map(Path, HOST_FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"{path}\n")
    yield
    directories = [f"{DRIVER}/include", f"{DRIVER}/tools", "/usr/local/dcmi", "/var/queue_schedule"]
    run("rm", "-rf", "/dev/devmm_svm", SBIN_NPU_SMI, *HOST_FILES, *directories)


@pytest.fixture
def installed(injection_mode, cluster, host_files):
    cluster.apply_manifest(MANIFEST)
    until(lambda: cluster.allocatable("Ascend910") == 8, PATIENCE_SECONDS, every=0.2)
    yield cluster
    print(cluster.kubectl("logs", "--namespace=kube-system", "--selector=hami.io/webhook", "--tail=-1"))
    cluster.kubectl("delete", "--cascade=foreground", "-f", MANIFEST)
    wait_for_no_plugin(cluster)


def submit(cluster, name, mounts=()):
    """A pod with two chips, which mounts these paths of the host itself."""
    pod = load_example_pod("pod-standalone.yaml", name)
    volumes = {f"host-{number}": path for number, path in enumerate(mounts)}
    pod["spec"]["volumes"] = [{"name": key, "hostPath": {"path": path}} for key, path in volumes.items()]
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": key, "mountPath": path} for key, path in volumes.items()]
    cluster.create_pod(pod)


def assert_has_exactly_its_chips(cluster, name):
    env = cluster.read_env(name, "main")
    chips = {device_id.removeprefix("Ascend910-") for device_id in cluster.list_device_ids()[name]}
    assert len(chips) == 2
    assert env["ASCEND_DOCKER_RUNTIME"] == "True"
    assert set(env["ASCEND_VISIBLE_DEVICES"].split(",")) == chips
    devices = cluster.kubectl("exec", name, "--", "ls", "/dev")
    assert set(re.findall(r"davinci(\d+)", devices)) == chips
    assert set(devices.split()) >= SHARED_DEVICES


def read_files(cluster, name, *paths):
    return cluster.kubectl("exec", name, "--", "cat", *paths).split()


def read_start_error(cluster, name):
    status = cluster.wait_for_pod(name)
    assert status["phase"] == "Failed"
    return status["containerStatuses"][0]["state"]["terminated"]["message"]


def run_check(cluster):
    return cluster.kubectl(*IN_PLUGIN, "sh", "-c", "ascend-device-plugin --check || true")


def test_pods_get_exactly_their_chips_and_the_drivers_files(installed):
    cluster = installed
    # Only a container's first process has the runtime's variables; one that `kubectl exec` starts does not.
    assert "ASCEND_DOCKER_RUNTIME=True" in cluster.kubectl(*IN_PLUGIN, "cat", "/proc/1/environ").split("\0")
    mounts_by_pod = {
        "plain": [],
        "mounts-libraries": [*USUAL_POD_MOUNTS, f"{DRIVER}/lib64/", f"{DRIVER}/version.info"],
        "mounts-driver": [*USUAL_POD_MOUNTS, DRIVER],
    }
    for name, mounts in mounts_by_pod.items():
        submit(cluster, name, mounts)
    for name in mounts_by_pod:
        assert_has_exactly_its_chips(cluster, name)
        assert read_files(cluster, name, *HOST_FILES) == HOST_FILES
        assert cluster.kubectl("exec", name, "--", "sha256sum", LIBRARY) == run("sha256sum", LIBRARY)


def test_npu_smi_that_has_moved_to_sbin_reaches_the_container(installed):
    """In CDI mode the runtime has mounted the old file into the plugin's container, where it outlives the host's."""
    os.rename(NPU_SMI, SBIN_NPU_SMI)
    submit(installed, "job")
    assert_has_exactly_its_chips(installed, "job")
    assert read_files(installed, "job", NPU_SMI) == [NPU_SMI]


def test_npu_smi_that_is_a_link_stops_pods_in_legacy_mode_only(installed, injection_mode):
    os.rename(NPU_SMI, SBIN_NPU_SMI)
    os.symlink(SBIN_NPU_SMI, NPU_SMI)
    submit(installed, "job")
    if injection_mode == "legacy":
        assert "filePath has a soft link" in read_start_error(installed, "job")
        assert re.search(rf"^warn .*{NPU_SMI}.* link", run_check(installed), re.MULTILINE)
    else:
        assert_has_exactly_its_chips(installed, "job")
        assert read_files(installed, "job", NPU_SMI) == [NPU_SMI]
