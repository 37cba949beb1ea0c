"""Real admission webhooks change, refuse or delay the plugin's requests, and pods are served all the same."""

import threading
import time
from contextlib import closing

import pytest

from testbed.cluster.cluster import PLUGIN_USER
from testbed.cluster.webhook import Webhook, allow, deny
from testbed.standins.process import until
from tests.e2e.conftest import LARGE, SMALL, assert_runs_right

LOCK_RELEASE_SECONDS = 5
POLICY = "annotations are frozen by the site's policy"


def undo_patch(request):
    return allow(
        {"op": "replace", "path": "/metadata/annotations", "value": request["oldObject"]["metadata"]["annotations"]}
    )


def deny_patch(request):
    return deny(403, POLICY)


def never_answer(request):
    threading.Event().wait(30)  # the API server's timeout for this webhook
    return allow()


@pytest.mark.parametrize(
    "review", [undo_patch, deny_patch, never_answer, None], ids=["undoes", "denies", "hangs", "is-down"]
)
def test_pods_run_and_their_locks_go_whatever_a_webhook_does_to_the_patch(cluster, review):
    cluster.start_plugin()
    with closing(Webhook(cluster, "UPDATE", "pods", review)):
        for number, name in enumerate(["first", "second"]):
            asks = [cluster.ask(number, template=SMALL), cluster.ask(number + 4, template=LARGE)]
            assert_runs_right(cluster, name, *asks)
            until(lambda: not cluster.lock(), LOCK_RELEASE_SECONDS)
            assert cluster.pod(name)["metadata"]["annotations"]["hami.io/bind-phase"] == "allocating"
    assert not cluster.events("DeadLockReleased")


def test_log_quotes_why_the_api_server_refused_and_blames_no_permission(cluster):
    plugin = cluster.start_plugin()
    with closing(Webhook(cluster, "UPDATE", "pods", deny_patch)):
        assert_runs_right(cluster, "job", cluster.ask(0))
        line = plugin.wait_for_log(POLICY)
    assert 'admission webhook "review.testbed.example" denied the request' in line
    assert "permission" not in line
    assert "Role" not in line


def test_retry_after_on_an_event_delays_only_events(cluster):
    retry_after_seconds = 15
    attempts = []

    def throttle_first_event(request):
        if request["userInfo"]["username"] != PLUGIN_USER:
            return allow()
        attempts.append(time.monotonic())
        if len(attempts) == 1:
            return deny(429, "too many events", retryAfterSeconds=retry_after_seconds)
        return allow()

    cluster.start_plugin()
    with closing(Webhook(cluster, "CREATE", "events", throttle_first_event)):
        cluster.driver.set(7, health=2)
        until(lambda: attempts)
        assert cluster.run_pod("job", cluster.ask(0)) == [{"ASCEND_VISIBLE_DEVICES": "0"}]
        assert time.monotonic() < attempts[0] + retry_after_seconds
        until(lambda: cluster.events("ChipFenced"), 60, every=0.2)
    assert attempts[1] >= attempts[0] + retry_after_seconds
