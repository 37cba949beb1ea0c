"""A real admission webhook, for tests in which the API server changes, refuses or delays a request."""

from __future__ import annotations

import base64
import json
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from testbed.cluster.cluster import NODE_IP, Cluster
from testbed.standins.process import until
from testbed.standins.scheduler import Json

CONFIGURATIONS_PATH = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
NAME = "testbed"
PROBED_RESOURCE = "podtemplates"  # nothing else creates one
Review = Callable[[Json], Json]  # from an AdmissionRequest to an AdmissionResponse


def allow(*patch: Json) -> Json:
    """Let the request through, with these JSON Patch operations."""
    if not patch:
        return {"allowed": True}
    return {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}


def deny(code: int, message: str, **details: object) -> Json:
    return {"allowed": False, "status": {"code": code, "message": message, "details": details}}


class Webhook(ThreadingHTTPServer):
    """Reviews one operation on one core resource until it is closed. Owns its configuration in the cluster.

    With no `review`, the API server is sent to a port where nothing listens.
    """

    def __init__(self, cluster: Cluster, operation: str, resource: str, review: Review | None) -> None:
        super().__init__((NODE_IP, 0), ReviewHandler)
        self._cluster = cluster
        self._review = review
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        cluster.authority.issue_cert(NODE_IP).configure_cert(tls)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        hooks = [
            self._describe("probe", "CREATE", PROBED_RESOURCE, self.server_port),
            self._describe("review", operation, resource, self.server_port if review else 1),
        ]
        cluster.api("POST", CONFIGURATIONS_PATH, {"metadata": {"name": NAME}, "webhooks": hooks})
        until(self._is_in_force)

    def _describe(self, name: str, operation: str, resource: str, port: int) -> Json:
        authority = base64.b64encode(self._cluster.authority.cert_pem.bytes()).decode()
        return {
            "name": f"{name}.testbed.example",
            "clientConfig": {"url": f"https://{NODE_IP}:{port}/", "caBundle": authority},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "timeoutSeconds": 30,
        }

    def _is_in_force(self) -> bool:
        """The API server takes up a configuration some time after it has stored it."""
        template = {"spec": {"containers": [{"name": "probe", "image": "probe"}]}}
        probe = {"metadata": {"name": "probe"}, "template": template}
        reply = self._cluster.api("POST", f"/api/v1/namespaces/default/{PROBED_RESOURCE}?dryRun=All", probe)
        return "labels" in reply["metadata"]

    def answer(self, request: Json) -> Json:
        if self._review is None or request["resource"]["resource"] == PROBED_RESOURCE:
            return allow({"op": "add", "path": "/metadata/labels", "value": {"reviewed": "true"}})
        return self._review(request)

    def close(self) -> None:
        self._cluster.api("DELETE", f"{CONFIGURATIONS_PATH}/{NAME}")
        until(lambda: not self._is_in_force())
        self.shutdown()
        self.server_close()


class ReviewHandler(BaseHTTPRequestHandler):
    server: Webhook

    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        review["response"] = {"uid": request["uid"], **self.server.answer(request)}
        body = json.dumps(review).encode()
        with suppress(OSError):  # the API server may have given up
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Stay out of the tests' output."""
