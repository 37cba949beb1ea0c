"""A stand-in API server on TLS. It really applies patches, and misbehaves on request."""

from __future__ import annotations

import base64
import copy
import json
import re
import socket
import ssl
import threading
import time
import urllib.parse
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import trustme

from testbed.standins.scheduler import Json, format_time

USER = "system:serviceaccount:kube-system:hami-ascend"
PATCH_DOES_NOT_APPLY = "the server rejected our request due to an error in our request"
VERBS = {"GET": "get", "PATCH": "patch", "POST": "create"}


@dataclass
class Fault:
    """What to do to the next `times` requests whose "METHOD path" matches."""

    match: str = ""
    times: float = 1
    status: int = 0
    message: str = ""  # of the Status that comes with `status`
    retry_after: int = 0
    delay: float = 0
    lose_reply: bool = False  # apply the request, then drop the connection
    cut_reply: bool = False  # send half of the body, then drop the connection
    before: Callable[[], object] | None = None
    after: Callable[[], object] | None = None


class Rejected(Exception):
    """A request fails with this HTTP status."""

    def __init__(self, status: int, message: str = "") -> None:
        self.status = status
        self.message = message or HTTPStatus(status).phrase

    def format_status(self) -> Json:
        reason = HTTPStatus(self.status).phrase.replace(" ", "")
        return {"kind": "Status", "status": "Failure", "message": self.message, "reason": reason, "code": self.status}


def merge_patch(target: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge_patch(result.get(key), value)
    return result


def json_patch(target: Json, steps: list[Json]) -> Json:
    """A missing key passes a test for null. A missing parent fails any step."""
    result = copy.deepcopy(target)
    for step in steps:
        *parents, key = (part.replace("~1", "/").replace("~0", "~") for part in step["path"].split("/")[1:])
        holder = result
        for parent in parents:
            if parent not in holder:
                raise Rejected(422, PATCH_DOES_NOT_APPLY)
            holder = holder[parent]
        if step["op"] == "remove" and key in holder:
            del holder[key]
        elif step["op"] == "add" or (step["op"] == "replace" and key in holder):
            holder[key] = step["value"]
        elif step["op"] != "test" or holder.get(key) != step["value"]:
            raise Rejected(422, PATCH_DOES_NOT_APPLY)
    return result


def matches(pod: Json, selector_terms: list[tuple[str, str, str, str]]) -> bool:
    for part, field, operator, value in selector_terms:
        equal = pod.get(part, {}).get(field, "") == value
        wanted = operator != "!="
        if equal != wanted:
            return False
    return True


def format_managed_fields(label_managers: dict[str, str]) -> list[Json]:
    """An entry for each manager of a label, and one without labels, as the kubelet's updates of the status leave it."""
    entries: list[Json] = [
        {"manager": "kubelet", "operation": "Update", "subresource": "status", "fieldsV1": {"f:status": {}}}
    ]
    for manager in sorted(set(label_managers.values())):
        labels: Json = {f"f:{key}": {} for key, its_manager in label_managers.items() if its_manager == manager}
        entries.append({"manager": manager, "operation": "Update", "fieldsV1": {"f:metadata": {"f:labels": labels}}})
    return entries


def format_kubeconfig(server: str, authority: trustme.CA, user: Json) -> str:
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(authority.cert_pem.bytes()).decode()}
    lists = {"clusters": {"cluster": cluster}, "users": {"user": user}}
    lists["contexts"] = {"context": {"cluster": "test", "user": "test"}}
    entries = {kind: [{"name": "test", **entry}] for kind, entry in lists.items()}
    return json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **entries})


def inline_certificate(certificate: trustme.LeafCert) -> Json:
    """A kubeconfig's user."""
    blobs = {"client-certificate-data": certificate.cert_chain_pems[0], "client-key-data": certificate.private_key_pem}
    return {key: base64.b64encode(blob.bytes()).decode() for key, blob in blobs.items()}


class ApiServer:
    """Owns one node, its pods and events. Stored objects are replaced, never changed."""

    def __init__(self, node_name: str, kubelet_version: str) -> None:
        self.authority = trustme.CA()
        self.token = "token-" + uuid.uuid4().hex
        self.port = 0
        self.node_path = f"/api/v1/nodes/{node_name}"
        node_info = {"kubeletVersion": f"v{kubelet_version}", "containerRuntimeVersion": "containerd://1.7.27"}
        node = {"metadata": {"name": node_name, "labels": {}}, "status": {"nodeInfo": node_info}}
        self.objects: dict[str, Json] = {self.node_path: node}
        self._label_managers: dict[str, str] = {}
        self.stale_cache: dict[str, Json] | None = None  # what a list with resourceVersion=0 sees instead
        self.forbidden: set[str] = set()  # such as "create events"
        self.faults: list[Fault] = []
        self.requests: list[str] = []
        self.pod_patches: list[tuple[str, Any]] = []  # the pod's name and the body, also of those that were refused
        self.protected_annotations: set[str] = set()  # a webhook denies any patch that changes one of these on a pod
        self.connections: list[socket.socket] = []
        self._lock = threading.RLock()
        self._version = 0
        self.label_node({"kubernetes.io/hostname": node_name}, "kubelet")
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.verify_mode = ssl.CERT_OPTIONAL
        self.authority.issue_cert("127.0.0.1", "0.0.0.0").configure_cert(self.tls)
        self.authority.configure_trust(self.tls)
        self.start()

    def start(self) -> None:
        self._server = Server(self)
        self.port = self._server.server_address[1]
        self.url = f"https://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        while self.connections:
            with suppress(OSError):
                socket.socket.shutdown(self.connections.pop(), socket.SHUT_RDWR)

    def update(self, path: str, patch: Json) -> Json:
        with self._lock:
            self._version += 1
            merged = merge_patch(self.objects.get(path), patch)
            self.objects[path] = merge_patch(merged, {"metadata": {"resourceVersion": str(self._version)}})
            return self.objects[path]

    @staticmethod
    def pod_path(name: str, namespace: str = "default") -> str:
        return f"/api/v1/namespaces/{namespace}/pods/{name}"

    def create_pod(self, pod: Json) -> Json:
        defaults = {
            "metadata": {"uid": str(uuid.uuid4()), "creationTimestamp": format_time()},
            "spec": {"schedulerName": "default-scheduler"},
            "status": {"phase": "Pending"},
        }
        path = self.pod_path(pod["metadata"]["name"], pod["metadata"]["namespace"])
        return self.update(path, merge_patch(defaults, pod))

    def delete_pod(self, name: str) -> None:
        with self._lock:
            del self.objects[self.pod_path(name)]

    def pod_annotations(self, name: str, namespace: str = "default") -> dict[str, str]:
        return dict(self.objects[self.pod_path(name, namespace)]["metadata"].get("annotations", {}))

    def node_annotations(self) -> dict[str, str]:
        return dict(self.objects[self.node_path]["metadata"].get("annotations", {}))

    def node_labels(self) -> dict[str, str]:
        return dict(self.objects[self.node_path]["metadata"]["labels"])

    def annotate_node(self, annotations: Json) -> None:
        self.update(self.node_path, {"metadata": {"annotations": annotations}})

    def label_node(self, labels: Json, manager: str = "kubectl-label") -> Json:
        """A label belongs to the last manager that changed its value. Writing the same value takes nothing over."""
        with self._lock:
            before = self.node_labels()
            after = merge_patch(before, labels)
            self._label_managers = {
                key: self._label_managers[key] if before.get(key) == value else manager for key, value in after.items()
            }
            metadata = {"labels": labels, "managedFields": format_managed_fields(self._label_managers)}
            return self.update(self.node_path, {"metadata": metadata})

    def events(self, reason: str) -> list[str]:
        with self._lock:
            return [e["message"] for path, e in self.objects.items() if "/events/" in path and e["reason"] == reason]

    def pod_events(self, reason: str, name: str, namespace: str = "default") -> list[Json]:
        """Those that `kubectl describe pod` shows, for which kind, name, namespace and UID must all be right."""
        with self._lock:
            uid = self.objects[self.pod_path(name, namespace)]["metadata"]["uid"]
            events = [event for path, event in self.objects.items() if f"/{namespace}/events/" in path]
        pod = {"kind": "Pod", "name": name, "namespace": namespace, "uid": uid}
        return [e for e in events if e["reason"] == reason and pod.items() <= e["involvedObject"].items()]

    def expire_events(self) -> None:
        with self._lock:
            self.objects = {path: stored for path, stored in self.objects.items() if "/events/" not in path}

    def freeze_cache(self) -> None:
        """From now on, cached lists show this moment."""
        with self._lock:
            self.stale_cache = dict(self.objects)

    def take_fault(self, request: str) -> Fault:
        with self._lock:
            self.requests.append(request)
            fault = next((f for f in self.faults if f.times > 0 and re.search(f.match, request)), Fault())
            fault.times -= 1
            return fault

    def answer(self, method: str, url: str, content_type: str, body: Any, manager: str) -> Json:
        path, _, query = url.partition("?")
        if path.endswith("/selfsubjectaccessreviews"):
            permission = "{verb} {resource}".format(**body["spec"]["resourceAttributes"])
            return {"status": {"allowed": permission not in self.forbidden}}
        verb = "list" if path == "/api/v1/pods" else VERBS[method]
        resource = re.findall("/(nodes|pods|events)", path)[0]
        if f"{verb} {resource}" in self.forbidden:
            denial = f'User "{USER}" cannot {verb} resource "{resource}" in API group "" at the cluster scope'
            raise Rejected(403, f"{resource} is forbidden: {denial}")
        with self._lock:
            if verb == "list":
                return self._list_pods(dict(urllib.parse.parse_qsl(query)))
            if verb == "create":
                return self._create(f"{path}/{body['metadata']['name']}", body)
            if path not in self.objects:
                raise Rejected(404, f'{resource} "{path.rpartition("/")[2]}" not found')
            if verb == "get":
                return self.objects[path]
            return self._patch(path, content_type, body, manager)

    def _create(self, path: str, body: Json) -> Json:
        if path in self.objects:
            raise Rejected(409, "it already exists")
        if not path.startswith(f"/api/v1/namespaces/{body['involvedObject'].get('namespace') or 'default'}/"):
            raise Rejected(422, "involvedObject.namespace does not match event.namespace")
        return self.update(path, body)

    def _list_pods(self, query: dict[str, str]) -> Json:
        """A list from the cache comes in one piece, whatever its limit. `spec.nodeName=` selects unscheduled pods."""
        cached = query.get("resourceVersion") == "0"
        if cached and "continue" in query:
            raise Rejected(400, "specifying resource version is not allowed when using continue")
        objects = self.stale_cache if cached and self.stale_cache else self.objects
        paths = sorted(path for path in objects if "/pods/" in path and path > query.get("continue", ""))
        terms = re.findall(r"(\w+)\.(\w+)(!=|==?)([^,]*)", query["fieldSelector"])
        paths = [path for path in paths if matches(objects[path], terms)]
        metadata = {"resourceVersion": str(self._version)}
        limit = int(query.get("limit", 0))
        if not cached and 0 < limit < len(paths):
            paths = paths[:limit]
            metadata["continue"] = paths[-1]
        return {"kind": "PodList", "metadata": metadata, "items": [objects[path] for path in paths]}

    def _patch(self, path: str, content_type: str, body: Any, manager: str) -> Json:
        if "/pods/" in path:
            self.pod_patches.append((path.rpartition("/")[2], body))
        if content_type == "application/json-patch+json":
            patched = json_patch(self.objects[path], body)
            self._ask_webhook(self.objects[path], patched)
            self.objects[path] = patched
            return self.update(path, {})
        if content_type != "application/merge-patch+json":
            raise Rejected(415)
        metadata = self.objects[path]["metadata"]
        for guard, status in (("resourceVersion", 409), ("uid", 422)):
            if body.get("metadata", {}).get(guard, metadata.get(guard)) != metadata.get(guard):
                raise Rejected(status)
        self._ask_webhook(self.objects[path], merge_patch(self.objects[path], body))
        if path == self.node_path:
            self.label_node(body["metadata"].get("labels", {}), manager)
        return self.update(path, body)

    def _ask_webhook(self, before: Json, after: Json) -> None:
        for key in self.protected_annotations:
            if before["metadata"].get("annotations", {}).get(key) != after["metadata"].get("annotations", {}).get(key):
                raise Rejected(403, f'admission webhook "vpod.hami.io" denied the request: {key} may not be changed')


class Server(ThreadingHTTPServer):
    block_on_close = False
    request_queue_size = 64

    def __init__(self, api: ApiServer) -> None:
        self.api = api
        super().__init__(("127.0.0.1", api.port), Handler)

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), self.api.tls.wrap_socket(request, server_side=True) as connection:
            self.api.connections.append(connection)
            Handler(connection, client_address, self)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server

    def do_GET(self) -> None:
        api = self.server.api
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        fault = api.take_fault(f"{self.command} {urllib.parse.unquote(self.path)}")
        time.sleep(fault.delay)
        if fault.before:
            fault.before()
        known = self.headers["Authorization"] == f"Bearer {api.token}" or self.request.getpeercert()
        try:
            if fault.status or not known:
                raise Rejected(fault.status or 401, fault.message)
            manager = self.headers.get("User-Agent", "").partition("/")[0]
            reply = api.answer(self.command, self.path, self.headers["Content-Type"], body, manager)
            status = 200
        except Rejected as rejected:
            reply = rejected.format_status()
            status = rejected.status
        if fault.after:
            fault.after()
        if fault.lose_reply:
            self.close_connection = True
            return
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if fault.retry_after:
            self.send_header("Retry-After", str(fault.retry_after))
        self.end_headers()
        self.close_connection = self.close_connection or fault.cut_reply
        self.wfile.write(content[: len(content) // 2] if fault.cut_reply else content)

    do_PATCH = do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass
