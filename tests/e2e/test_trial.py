"""The trial, by the commands of its guide: it reports on a node that another plugin serves, and changes nothing."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from testbed.cluster.cluster import DEVICE_PLUGINS, NODE, NODE_PATH, PATIENCE_SECONDS, TRIAL_USER
from testbed.standins.driver import PROJECT
from testbed.standins.process import run, until
from tests.e2e.conftest import PROGRAM_FILES, SMALL, WORD, assert_runs_right, identify
from tests.e2e.procedures import follow

GUIDE = (PROJECT / "docs/install.md").read_text().split("\n## The trial\n")[1].split("\n## ")[0]
IN_CLUSTER, CHOOSE_NODE, DESCRIBE, ON_HOST, ON_HOST_WITH_CONFIG = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
APPLY, WAIT_AND_DELETE = IN_CLUSTER.split("\n", 1)
MANIFEST = PROJECT / "examples/trial.yaml"
NODE_LABELS = ["ascend", "accelerator", "node.kubernetes.io/npu.chip.name"]
SYSTEM_PYTHON = "/usr/bin/python3"


@pytest.fixture
def source(tmp_path):
    """A copy of the files that the guide uses, since its commands write beside them."""
    directory = tmp_path / "source"
    (directory / "examples").mkdir(parents=True)
    for name in (*PROGRAM_FILES, "requirements.txt", "config.yaml", "examples/trial.yaml"):
        shutil.copy(PROJECT / name, directory / name)
    return directory


@pytest.fixture
def node(cluster, images):
    """A node without NPU labels, in a cluster with neither ConfigMap nor a DaemonSet of ours."""
    cluster.kubectl("delete", "--namespace=kube-system", "daemonset/hami-ascend-device-plugin")
    unlabel = ["label", "node", NODE, *(f"{label}-" for label in NODE_LABELS)]
    cluster.kubectl(*unlabel)
    # A read-only mount leaves the mounts below it writable. So the simulated driver can still record its calls.
    run("mount", "--bind", cluster.driver.state, cluster.driver.state)
    yield
    cluster.kubectl("delete", "--ignore-not-found", "--cascade=foreground", "-f", MANIFEST)
    run("umount", "--lazy", cluster.driver.state)
    cluster.kubectl("delete", "--ignore-not-found", "-f", PROJECT / "examples/volcano-configmap.yaml")
    cluster.kubectl("delete", "--ignore-not-found", "-f", PROJECT / "examples/node-config.yaml")
    cluster.kubectl(*unlabel)


@pytest.fixture
def served(cluster, node, go_plugin):
    """The Go plugin serves the node. It has one pod with a vNPU, and a vNPU that no pod made, whose ID this gives."""
    cluster.kubectl("label", "node", NODE, "ascend=on")
    cluster.kubectl("apply", "-f", PROJECT / "examples/volcano-configmap.yaml")
    assert_runs_right(cluster, "job", cluster.ask(3, template=SMALL))
    until(lambda: not cluster.lock())
    cluster.driver.create_vnpu(3, SMALL)
    return cluster.driver.create_vnpu(6, SMALL)


def list_host_files(cluster):
    """What the sandbox has changed in /etc, /opt and /usr, and all of /dev and of the plugins' directory."""
    overlays = [Path(os.environ["NPU_SANDBOX"], name, "upper") for name in ("etc", "opt", "usr")]
    paths = [path for root in (*overlays, Path("/dev"), DEVICE_PLUGINS) for path in root.rglob("*")]
    paths = [path for path in paths if not path.is_relative_to(cluster.driver.state)]
    files = {str(path): (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in paths if not path.is_char_device()}
    return files, sorted(paths), sorted(os.listdir("/var"))


def describe_state(cluster):
    """All that a plugin could change, but for the handshake that the running one renews."""
    metadata = cluster.node()["metadata"]
    annotations = {key: value for key, value in metadata["annotations"].items() if "handshake" not in key}
    pod = cluster.pod("job")["metadata"]["annotations"], identify(cluster, "job")
    driver = cluster.driver.vnpus(), cluster.driver.shared(), cluster.driver.changes()
    return list_host_files(cluster), metadata["labels"], annotations, pod, driver


def list_trial_requests(cluster):
    entries = map(json.loads, (cluster.directory / "audit.log").read_text().splitlines())
    return [entry for entry in entries if entry["user"]["username"] == TRIAL_USER]


def read_report(source):
    """Its sections by title. The header has none."""
    text = (source / "report.txt").read_text()
    print(text)
    parts = ["", *re.split(r"^== (.*) ==\n", text, flags=re.MULTILINE)]
    return dict(zip(parts[::2], parts[1::2]))


def test_job_reports_on_a_served_node_and_writes_nothing(cluster, served, source):
    before = describe_state(cluster)
    inits = len(cluster.driver.init_pids())
    earlier_requests = len(list_trial_requests(cluster))
    follow(cluster, IN_CLUSTER, directory=source)

    report = read_report(source)
    assert list(report)[-1] == "Verdict"
    assert report["Verdict"].startswith("this node can switch after")  # the vNPU that no pod made withholds a chip
    assert re.search(r"^kubelet: .*{}\.{}".format(*cluster.version), report["Node"], re.MULTILINE)
    assert re.search(f"^runtime: .*{cluster.runtime}", report["Node"], re.MULTILINE)
    assert f"resource: huawei.com/{WORD}" in report["Node"]
    assert all(cluster.driver.uuid(physical_id) in report["Chips"] for physical_id in range(8))
    assert "default/job/c0: same" in report["Containers"]
    assert not re.search(rf"\b(?:148|{served})\b", report["vNPUs that would be destroyed"])
    assert re.findall(r"^fail .*", report["Findings"], re.MULTILINE) == []

    requests = list_trial_requests(cluster)[earlier_requests:]
    assert {(entry["verb"], entry["responseStatus"]["code"]) for entry in requests} == {("get", 200), ("list", 200)}
    assert len(cluster.driver.init_pids()) > inits  # so the driver's record does cover the trial
    assert describe_state(cluster) == before
    assert_runs_right(cluster, "next", cluster.ask(4))
    assert [title for title in report if title and f"\n| {title} |" not in GUIDE] == []


def test_job_does_not_prepare_a_node_for_soft_slices(cluster, node, go_plugin, source):
    cluster.kubectl("label", "node", NODE, "ascend=on")
    examples = PROJECT / "examples"
    cluster.kubectl("apply", "-f", examples / "volcano-configmap.yaml", "-f", examples / "node-config.yaml")
    assert_runs_right(cluster, "job", cluster.ask(3))
    library = Path("/usr/local/hami-vnpu-core/libvnpu.so")  # as the Go plugin leaves it
    library.parent.mkdir(exist_ok=True)
    shutil.copy("/usr/local/Ascend/driver/lib64/common/libc_sec.so", library)
    try:
        before = describe_state(cluster)
        follow(cluster, IN_CLUSTER, directory=source)
        assert describe_state(cluster) == before
    finally:
        library.unlink()
    assert re.search(r"^ours: .*\b80\b", read_report(source)["Offer"], re.MULTILINE)


@pytest.mark.parametrize("label", ["accelerator=huawei-Ascend910", "node.kubernetes.io/npu.chip.name=910B3"])
def test_job_finds_a_node_of_huaweis_plugin_and_tries_standalone_mode(cluster, node, source, label):
    cluster.kubectl("label", "node", NODE, label)
    follow(cluster, IN_CLUSTER, directory=source)
    node_section = read_report(source)["Node"]
    assert "mode: standalone" in node_section
    assert "resource: huawei.com/Ascend910\n" in node_section


def test_job_avoids_a_node_without_labels_until_it_is_chosen(cluster, node, source):
    cluster.api("PATCH", NODE_PATH, {"metadata": {"labels": {"accelerator": "another-vendor"}}})
    follow(cluster, APPLY, directory=source)
    until(lambda: "FailedScheduling" in follow(cluster, DESCRIBE), PATIENCE_SECONDS, every=0.5)
    cluster.kubectl("delete", "--cascade=foreground", "-f", MANIFEST)

    follow(cluster, CHOOSE_NODE + WAIT_AND_DELETE, directory=source)
    assert f"node: {NODE}" in (source / "report.txt").read_text()


def skip_unless_externally_managed():
    """And unless build/wheels, which stands in for the package index, suits this Python."""
    question = "import sys, sysconfig; print(sysconfig.get_path('stdlib'), 'cp%d%d' % sys.version_info[:2])"
    library, tag = run(SYSTEM_PYTHON, "-c", question).split()
    if not Path(library, "EXTERNALLY-MANAGED").exists():
        pytest.skip(f"{SYSTEM_PYTHON} is not externally managed")
    if not list(PROJECT.glob(f"build/wheels/grpcio-*-{tag}-*")):
        pytest.skip(f"build/wheels is for another Python: make clean, then make e2e PYTHON={SYSTEM_PYTHON}")


def test_host_commands_work_with_an_externally_managed_python(cluster, go_plugin, source, tmp_path):
    skip_unless_externally_managed()
    assert_runs_right(cluster, "job", cluster.ask(3, template=SMALL))
    cluster.driver.create_vnpu(6, SMALL)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(PROJECT / "build/wheels"), "PIP_CONFIG_FILE": os.devnull}
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), **offline}
    before = describe_state(cluster)

    subprocess.run(["bash", "-ec", ON_HOST], cwd=source, env=environment, check=True)
    assert "mode: standalone" in read_report(source)["Node"]
    subprocess.run(["bash", "-ec", ON_HOST_WITH_CONFIG], cwd=source, env=environment, check=True)
    report = read_report(source)
    assert f"resource: huawei.com/{WORD}" in report["Node"]
    assert cluster.driver.uuid(7) in report["Chips"]
    assert describe_state(cluster) == before
