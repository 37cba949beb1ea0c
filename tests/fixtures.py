"""Fixtures for every test. pyproject.toml loads this as a plugin, so that test_plugin.py has them too."""

from contextlib import ExitStack

import pytest
from hypothesis import settings

import ascend_device_plugin  # noqa: F401  (it sets the variables that make gRPC safe to fork, before gRPC is imported)
from testbed.standins.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start every daemon as a new program; that is slower")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture
def make_rig(request):
    """Makes simulated nodes. A failed test shows the daemons' logs, and no test may leave a traceback in one."""
    rigs = []
    with ExitStack() as stack:

        def make(*arguments, **options):
            rigs.append(stack.enter_context(Rig(*arguments, **options)))
            if not request.node.get_closest_marker("no_fork") and not request.config.option.no_fork:
                rigs[-1].may_fork = True
                rigs[-1].set_constants()
            return rigs[-1]

        yield make
        logs = "".join(process.log() for rig in rigs for process in rig.processes)
        print(logs)
    assert logs.count("Traceback") == logs.count("RuntimeError: planted by a test")


@pytest.fixture
def rig(make_rig):
    """Eight 910B3 chips, with the daemon not yet started."""
    return make_rig()
