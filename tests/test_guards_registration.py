"""When to register again and when to leave, with a plain file for the kubelet's socket. No daemon runs here."""

import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

import ascend_device_plugin as plugin
from tests.helpers import MODEL

FIRST_PAUSE_SECONDS = 100


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory(prefix="npu-", dir="/tmp") as path:  # a socket's path must be short
        Path(path, "kubelet.sock").touch()
        yield Path(path)


@pytest.fixture
def stream():
    return plugin.DeviceStream(plugin.Deadline(1000), is_opened=True)


@pytest.fixture
def registration(directory, stream, monkeypatch):
    """It has registered once."""
    monkeypatch.setattr(plugin, "register", Mock())
    registration = plugin.KubeletRegistration(str(directory), Mock(expect_stream=lambda: stream))
    registration.FIRST_PAUSE_SECONDS = FIRST_PAUSE_SECONDS
    registration.MAX_PAUSE_SECONDS = registration.STABLE_SECONDS = 1000
    registration.register(MODEL)
    yield registration
    registration.close()


def restart_kubelet(directory):
    (directory / "new").touch()
    (directory / "new").rename(directory / "kubelet.sock")


def test_new_kubelet_undoes_the_registration_and_needs_no_pause(registration, directory):
    assert (registration.is_registered(MODEL), registration.is_due()) == (True, False)
    restart_kubelet(directory)
    assert (registration.is_registered(MODEL), registration.is_due()) == (False, True)


def test_pause_doubles_until_the_kubelet_is_new_or_a_registration_has_lasted(registration, directory):
    def register():
        registration.register(MODEL)
        return round(registration.next_try.left() / FIRST_PAUSE_SECONDS)

    assert [register(), register()] == [2, 4]
    restart_kubelet(directory)
    assert register() == 1
    registration.STABLE_SECONDS = 0
    assert [register(), register()] == [2, 1]


def test_closing_removes_both_names_of_the_socket(registration, directory):
    assert len(list(directory.glob("Ascend*.sock"))) == 2
    registration.close()
    assert list(directory.glob("Ascend*.sock")) == []


def test_change_to_the_checkpoint_is_no_quiet_moment(directory, monkeypatch):
    monkeypatch.setattr(plugin, "QUIET_SECONDS", 0)
    moment = plugin.QuietMoment(str(directory), None)
    (directory / "kubelet_internal_checkpoint").touch()
    assert [moment.has_come(MODEL), moment.has_come(MODEL)] == [False, True]


def test_server_stays_for_a_further_register(registration, directory):
    server = registration.server
    registration.register(MODEL)
    assert registration.server is server
