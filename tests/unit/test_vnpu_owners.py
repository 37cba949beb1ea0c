"""Which containers could own a vNPU, and when a surplus is worth a warning."""

import pytest

import ascend_device_plugin as plugin
from testbed.standins.scheduler import Ask
from tests.allocation import LARGE, SMALL, whole
from tests.helpers import chip, pod, records_of, snapshot_of

CHIPS = [chip(number) for number in range(2)]
NODE = snapshot_of(CHIPS)
ENV_FROM = {"envFrom": [{"configMapRef": {"name": "settings"}}]}
EVERY_KIND = {(number, template) for number in range(2) for template in (SMALL, LARGE)}


def vnpu(number, template, vnpu_id=100, unbound=True):
    return plugin.Vnpu(CHIPS[number], vnpu_id, template, unbound)


def sets(name, value):
    return {"env": [{"name": name, "value": value}]}


def list_owners(job, replies=None):
    return plugin.list_possible_owners([job], records_of(replies or {}, {job.uid}), NODE)


@pytest.mark.parametrize(
    ("ask", "spec", "kept"),
    [
        (Ask(["U0"], SMALL), {}, {(0, SMALL)}),
        (Ask(["U0"], SMALL), sets("ASCEND_VISIBLE_DEVICES", "1"), {(0, SMALL), (1, SMALL)}),
        (Ask(["U0"]), {}, set()),
        (Ask(["U0"]), sets("ASCEND_RUNTIME_OPTIONS", "VIRTUAL"), {(0, SMALL), (0, LARGE)}),
        (Ask(["U0"]), ENV_FROM, {(0, SMALL), (0, LARGE)}),
        (Ask([]), ENV_FROM, set()),
        (Ask([]), sets("ASCEND_VNPU_SPECS", SMALL), EVERY_KIND),
    ],
    ids=["slice", "own-chips", "whole", "own-options", "whole-env-from", "no-npu-env-from", "own-template"],
)
def test_container_protects_only_the_vnpus_that_it_could_own(ask, spec, kept):
    limits = {"huawei.com/Ascend910B3": str(len(ask.uuids))} if ask.uuids else {}
    job = pod("job", ask, spec={"containers": [{"name": "c0", "resources": {"limits": limits}, **spec}]})
    leaks = plugin.list_leaks([vnpu(*kind) for kind in EVERY_KIND], list_owners(job))
    assert EVERY_KIND - {(leak.chip.physical_id, leak.template) for leak in leaks} == kept


def test_reply_with_a_whole_chip_makes_no_owner():
    assert list_owners(pod("job", Ask(["U0"])), {"job/c0": whole(0)}) == set()


@pytest.mark.parametrize(
    ("other", "warnings"),
    [
        (vnpu(0, SMALL, 101), 2),
        (vnpu(0, SMALL, 101, unbound=False), 1),
        (vnpu(0, LARGE, 101), 0),
        (vnpu(1, SMALL, 116), 0),
    ],
    ids=["alike", "alike-and-in-use", "other-template", "other-chip"],
)
def test_only_unbound_vnpus_that_outnumber_their_owners_are_doubtful(other, warnings):
    owners = list_owners(pod("job", Ask(["U0"], SMALL)))
    assert len(list(plugin.describe_doubtful_vnpus([vnpu(0, SMALL), other], owners))) == warnings
