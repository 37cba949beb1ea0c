"""A container's own mounts win over the driver's files that the plugin would mount."""

import threading

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.process import until
from tests.allocation import FOR_EVER, mounts_of

DRIVER = "/usr/local/Ascend/driver"
LIBRARIES = f"{DRIVER}/lib64"
VERSION = f"{DRIVER}/version.info"
NPU_SMI = "/usr/local/bin/npu-smi"
HCCN = "/etc/hccn.conf"
INSTALL_INFO = "/etc/ascend_install.info"
DRIVER_FILES = {LIBRARIES, VERSION, NPU_SMI, HCCN, INSTALL_INFO}
GATE = "/.ascend-gate"
SOFT_SLICE_MOUNTS = {"/hami-vnpu-core", "/etc/ld.so.preload", "/hami-shared-region", "/hami-vnpu-shmem"}

each_mode = pytest.mark.parametrize("flags", [[], ["--standalone"]], ids=["scheduler", "standalone"])


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    for path in DRIVER_FILES - {LIBRARIES}:
        file = rig.host / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o755)
    return rig


def bind(rig, name, *containers):
    """Each container is an ask, and the paths that it mounts itself."""
    pod = rig.make_pod(name, *(ask for ask, _ in containers))
    pod["spec"]["volumes"] = [{"name": "own", "emptyDir": {}}]
    for spec, (_, paths) in zip(pod["spec"].get("initContainers", []) + pod["spec"]["containers"], containers):
        spec["volumeMounts"] = [{"name": "own", "mountPath": path} for path in paths]
    return rig.bind(pod)


def admit(rig, pod):
    replies = rig.admit(pod)
    until(lambda: not rig.lock())
    return replies


def list_left_out(reply):
    return DRIVER_FILES - mounts_of(reply).keys()


@each_mode
@pytest.mark.parametrize(
    ("own", "left_out"),
    [
        pytest.param([], set(), id="none"),
        pytest.param([HCCN], {HCCN}, id="the-same-file"),
        pytest.param(["/usr/local/bin"], {NPU_SMI}, id="its-directory"),
        pytest.param([DRIVER, "/etc"], {LIBRARIES, VERSION, HCCN, INSTALL_INFO}, id="several"),
        pytest.param([f"{DRIVER}/lib64/", "/usr//local/./bin"], {LIBRARIES, NPU_SMI}, id="untidy-paths"),
        pytest.param(["etc/hccn.conf"], {HCCN}, id="relative-path"),
        pytest.param([f"{DRIVER}/lib", "/etc/hccn", "/data/etc"], set(), id="only-a-like-name"),
        pytest.param([f"{LIBRARIES}/driver"], set(), id="inside-ours"),
    ],
)
def test_driver_file_at_or_under_a_containers_own_mount_is_left_out(rig, flags, own, left_out):
    rig.start_plugin("--pass_device_specs", *flags)
    assert list_left_out(admit(rig, bind(rig, "job", (rig.ask(0), own)))["c0"]) == left_out


@each_mode
def test_each_container_is_judged_by_its_own_mounts(rig, flags):
    rig.start_plugin("--pass_device_specs", *flags)
    containers = [(rig.ask(0, init=True), [HCCN]), (rig.ask(), [DRIVER]), (rig.ask(0, 1), [NPU_SMI])]
    replies = admit(rig, bind(rig, "job", *containers))
    assert {name: list_left_out(reply) for name, reply in replies.items()} == {"c0": {HCCN}, "c2": {NPU_SMI}}


@each_mode
def test_device_nodes_stay_for_a_container_that_mounts_dev(rig, flags):
    rig.start_plugin("--pass_device_specs", *flags)
    reply = admit(rig, bind(rig, "job", (rig.ask(0), ["/dev"])))["c0"]
    own_node = f"/dev/davinci{reply.envs['ASCEND_VISIBLE_DEVICES']}"
    assert {device.container_path for device in reply.devices} == {own_node, "/dev/davinci_manager"}


@pytest.mark.parametrize("flags", [[], ["--pass_device_specs"]], ids=["with-the-runtime", "without"])
def test_gate_and_a_soft_slices_own_mounts_always_stay(rig, flags):
    rig.enable_soft_slicing()
    rig.start_plugin(*flags)
    own = ["/etc", "/usr/local", "/hami-shared-region", GATE]
    reply = admit(rig, bind(rig, "job", (rig.ask(0, quota_mib=1000), own)))["c0"]
    assert {mount.container_path for mount in reply.mounts} == {GATE, *SOFT_SLICE_MOUNTS}


# --- Standalone mode has to find the container that asks ---


def test_only_what_all_fitting_containers_mount_is_left_out(rig):
    rig.start_plugin("--standalone", "--pass_device_specs")
    pod = bind(rig, "job", (rig.ask(0), [HCCN, "/usr/local/bin", DRIVER]))
    rig.kubelet.add_pod(bind(rig, "rival", (rig.ask(0), ["/etc", NPU_SMI])))
    assert list_left_out(admit(rig, pod)["c0"]) == {HCCN, NPU_SMI}


def test_containers_that_cannot_be_the_one_that_asks_do_not_count(rig):
    rig.start_plugin("--standalone", "--pass_device_specs")
    for name in ("running", "finished"):
        admit(rig, bind(rig, name, (rig.ask(0), [])))
    rig.finish_pod("finished")
    rig.kubelet.add_pod(bind(rig, "asks-for-two", (rig.ask(0, 1), [])))
    bind(rig, "not-yet-at-the-kubelet", (rig.ask(0), []))
    assert list_left_out(admit(rig, bind(rig, "job", (rig.ask(0), [HCCN])))["c0"]) == {HCCN}


def test_pod_that_the_api_server_lacks_gets_every_file_whatever_another_pod_mounts(rig):
    rig.start_plugin("--standalone", "--pass_device_specs")
    bind(rig, "not-yet-at-the-kubelet", (rig.ask(0), [DRIVER]))
    static = rig.make_pod("static", rig.ask(0))
    static["metadata"]["uid"] = 32 * "a"
    assert list_left_out(rig.kubelet.admit(static)["c0"]) == set()


@pytest.mark.parametrize("trouble", ["no-credentials", "forbidden", "down"])
def test_pod_gets_every_file_without_the_api_server(rig, trouble):
    if trouble == "no-credentials":
        del rig.environment["KUBECONFIG"]
    if trouble == "forbidden":
        rig.api.forbidden.add("list pods")
    rig.start_plugin("--standalone", "--pass_device_specs")
    pod = bind(rig, "job", (rig.ask(0), [HCCN]))
    if trouble == "down":
        rig.api.stop()
    assert list_left_out(rig.kubelet.admit(pod)["c0"]) == set()


def test_pod_does_not_wait_for_an_api_server_that_stalls(rig):
    rig.set_constants(ALLOCATE_SECONDS=1000, API_SECONDS=1000)  # to wait for either would outlast the kubelet's call
    rig.start_plugin("--standalone", "--pass_device_specs")
    pod = bind(rig, "job", (rig.ask(0), [HCCN]))
    over = threading.Event()
    rig.api.faults.append(Fault("GET .*/pods", times=FOR_EVER, before=over.wait))
    try:
        assert list_left_out(rig.kubelet.admit(pod)["c0"]) == set()
    finally:
        over.set()
