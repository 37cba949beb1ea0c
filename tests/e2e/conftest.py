"""One real cluster for all of these tests. Its NPUs are simulated."""

from pathlib import Path

import pytest

from testbed.cluster import Cluster
from testbed.driver import PRESETS, PROJECT

GO_MANIFEST = Path(__file__).with_name("go-plugin.yaml")
WORD = "Ascend910B3"


@pytest.fixture(scope="session")
def whole_cluster():
    return Cluster()


@pytest.fixture
def cluster(whole_cluster):
    """With eight 910B3 chips and the permissions of daemonset.yaml, but no plugin: the node lacks its label."""
    earlier = set(whole_cluster.processes)
    whole_cluster.driver.plug_in(PRESETS["910B"])
    whole_cluster.kubectl("apply", "-f", PROJECT / "daemonset.yaml")
    yield whole_cluster
    print(*(process.log() for name, process in whole_cluster.processes.items() if name not in earlier))
    print(whole_cluster.kubectl("get", "pods", "--all-namespaces"))
    whole_cluster.reset()


def serve(cluster, *flags, **options):
    return cluster.start_plugin(*flags, **options)


def identify(cluster, name):
    """What changes if a pod's containers are disturbed."""
    status = cluster.pod(name)["status"]
    return status["phase"], [(c["containerID"], c["restartCount"], c["ready"]) for c in status["containerStatuses"]]
