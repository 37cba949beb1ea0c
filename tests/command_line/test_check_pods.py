"""The pod runs but sees no NPU: --check names the pod, the cause and the remedy, in both modes."""

import os
import re

import pytest

from testbed.standins.apiserver import merge_patch
from testbed.standins.driver import PRESETS, make_chip
from testbed.standins.scheduler import Ask
from tests.checking import list_findings, list_warnings, run_check
from tests.helpers import BOTH_MODES

VISIBLE = "ASCEND_VISIBLE_DEVICES"
# Device nodes belong to the driver's user. Only root can arrange that; for anybody else, their own IDs will do.
OWNER, GROUP = (os.getuid(), os.getgid()) if os.getuid() else (1000, 1000)
STRANGER = OWNER + GROUP + 1
RUNTIME_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


@pytest.fixture(params=[[], ["--standalone"]], ids=["scheduler", "standalone"])
def start(request, make_rig):
    """Starts a sound node, in each of the two modes."""

    def start_node(chips=PRESETS["910B"]):
        rig = make_rig(chips)
        rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
        rig.start_plugin(*request.param)
        return rig

    return start_node


def run_pod(rig, name, chips, container=None, spec=None):
    """A pod with changes to its NPU container and to its spec."""
    pod = rig.make_pod(name, rig.ask(*chips), Ask([]))
    pod["spec"]["containers"][0].update(container or {})
    rig.admit(rig.bind(merge_patch(pod, {"spec": spec or {}}), lock=False))


def assert_findings(rig, expected):
    """Just these pods are named, each in one warning that has all of its patterns."""
    warnings = list_warnings(rig)
    assert sorted(re.findall(r"default/([\w-]+)", "\n".join(warnings))) == sorted(expected)
    for name, patterns in expected.items():
        (warning,) = [warning for warning in warnings if re.search(rf"default/{name}(?![\w-])", warning)]
        assert [pattern for pattern in ["^warn pods: ", *patterns] if not re.search(pattern, warning)] == [], warning
    assert len(warnings) == len(expected)


def test_pod_that_sets_the_variable_or_is_privileged(start):
    rig = start()
    field = {"fieldRef": {"fieldPath": "metadata.annotations['huawei.com/Ascend910']"}}
    privileged = {"securityContext": {"privileged": True}}
    run_pod(rig, "value", [0], {"env": [{"name": VISIBLE, "value": "7"}]})
    run_pod(rig, "empty", [1], {"env": [{"name": VISIBLE, "value": ""}]})
    run_pod(rig, "field", [2], {"env": [{"name": VISIBLE, "valueFrom": field}]})
    run_pod(rig, "no-limit", [], {"env": [{"name": VISIBLE, "value": "0-7"}]})
    run_pod(rig, "privileged", [3], privileged)

    run_pod(rig, "other-variable", [4], {"env": [{"name": "ASCEND_RT_VISIBLE_DEVICES", "value": "0"}]})
    run_pod(rig, "kube-proxy", [], privileged)
    run_pod(rig, "emptied-by-hami", [], {"env": [{"name": VISIBLE, "value": ""}]})
    run_pod(rig, "finished", [5], privileged)
    rig.finish_pod("finished")

    expected = dict.fromkeys(["value", "empty", "field", "no-limit"], [VISIBLE, "(?i)remove"])
    assert_findings(rig, {**expected, "privileged": ["privileged", "every chip", "(?i)drop|remove"]})


def dropping(*capabilities, **context):
    return {"capabilities": {"drop": list(capabilities)}, **context}


# By pod: its NPU container's securityContext, and its own.
LOCKED_OUT = {
    "drops-all": (dropping("ALL"), {}),
    "drops-override": (dropping("DAC_OVERRIDE"), {}),
    "user": ({"runAsUser": STRANGER}, {}),
    "pods-user": ({}, {"runAsUser": STRANGER, "supplementalGroups": [STRANGER]}),
    "own-group-wins": ({"runAsGroup": STRANGER}, {"runAsUser": STRANGER, "runAsGroup": GROUP}),
    "user-with-override": ({"runAsUser": STRANGER, "capabilities": {"add": ["DAC_OVERRIDE"]}}, {}),  # exec drops it
}
LET_IN = {
    "root": ({}, {}),
    "drops-another": (dropping("NET_RAW"), {}),
    "adds-override": ({"capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]}}, {}),
    "supplemental": (dropping("ALL"), {"supplementalGroups": [STRANGER, GROUP]}),
    "group": ({"runAsUser": STRANGER, "runAsGroup": GROUP}, {}),
    "pods-group": ({"runAsUser": STRANGER}, {"runAsGroup": GROUP}),
    "fs-group": ({"runAsUser": STRANGER}, {"fsGroup": GROUP}),
    "owner": (dropping("ALL", runAsUser=OWNER), {}),
    "own-user-wins": ({"runAsUser": 0}, {"runAsUser": STRANGER}),
}


def test_pod_that_may_not_open_the_device_nodes(start):
    rig = start([make_chip("910B3", n, n) for n in range(16)])
    for chip, (name, (own, pods)) in enumerate({**LOCKED_OUT, **LET_IN}.items()):
        run_pod(rig, name, [chip], {"securityContext": own}, {"securityContext": pods})
    run_pod(rig, "no-npu", [], {"securityContext": dropping("ALL", runAsUser=STRANGER)})
    assert_findings(rig, {})  # everyone may open them so far

    for node in rig.driver.dev.iterdir():
        os.chown(node, OWNER, GROUP)
        node.chmod(0o660)
    assert_findings(rig, dict.fromkeys(LOCKED_OUT, [rf"\b{GROUP}\b", "supplementalGroups"]))


@pytest.mark.parametrize("allocatable_mib", [44280, 43693])
def test_two_sizes_on_one_300i_duo_are_no_warning(make_rig, allocatable_mib):
    rig = make_rig([make_chip("310P3", n, 32768, n, ddr_mib=size) for n, size in enumerate([44280, 43693])])
    rig.environment["ASCEND_DOCKER_RUNTIME"] = "True"
    rig.config_file.write_text(rig.config_file.read_text().replace("21527", str(allocatable_mib)))
    rig.start_plugin()
    assert_findings(rig, {})


def read_pod_warnings(rig):
    """By the pod's name."""
    warnings = [line for line in list_findings(run_check(rig, 0), "warn") if line.startswith("warn pods: ")]
    return {name: line for line in warnings for name in re.findall(r"default/([\w-]+)", line)}


@BOTH_MODES
def test_check_names_a_pod_that_selects_a_chip_beyond_its_own(make_rig, mode):
    rig = make_rig([make_chip("910B3", n, n) for n in range(16)])
    rig.start_plugin(*mode)
    wrong = {"hosts-number": ([4], "4"), "one-past": ([0], "1"), "one-of-two": ([2, 3], "0,2")}
    right = {"first": ([5], "0"), "both": ([6, 7], "0,1"), "second": ([8, 9], "1"), "no-npu": ([], "4")}
    right["expanded-later"] = ([10], "$(CHIPS)")
    for name, (chips, value) in (wrong | right).items():
        run_pod(rig, name, chips, {"env": [{"name": RUNTIME_VISIBLE, "value": value}]})
    source = {"configMapKeyRef": {"name": "job", "key": "chips"}}
    run_pod(rig, "value-unknown", [11], {"env": [{"name": RUNTIME_VISIBLE, "valueFrom": source}]})

    warnings = read_pod_warnings(rig)
    assert sorted(warnings) == sorted(wrong)
    assert [line for line in warnings.values() if not re.search(rf"{RUNTIME_VISIBLE}.*\b0\b", line)] == []


@BOTH_MODES
def test_check_allows_that_the_runtime_may_give_the_device_nodes_to_the_pods_user(rig, mode):
    rig.start_plugin(*mode)
    stranger = {"runAsUser": os.getuid() + 4000, "runAsGroup": os.getgid() + 4000}
    run_pod(rig, "job", [0], {"securityContext": stranger})
    for node in rig.driver.dev.iterdir():
        node.chmod(0o660)
    warning = read_pod_warnings(rig)["job"]
    assert "device_ownership_from_security_context" in warning and "supplementalGroups" in warning
