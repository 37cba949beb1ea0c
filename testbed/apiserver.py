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
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import trustme

from testbed.scheduler import Json


@dataclass
class Fault:
    """What to do to the next `times` requests whose "METHOD path" matches."""

    match: str = ""
    times: float = 1
    status: int = 0
    retry_after: int = 0
    delay: float = 0
    lose_reply: bool = False  # apply the request, then drop the connection
    before: Callable[[], object] | None = None
    after: Callable[[], object] | None = None


class Rejected(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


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
    result = copy.deepcopy(target)
    for step in steps:
        *parents, key = (part.replace("~1", "/").replace("~0", "~") for part in step["path"].split("/")[1:])
        holder = result
        for parent in parents:
            holder = holder.get(parent, {})
        if step["op"] == "remove" and key in holder:
            del holder[key]
        elif step["op"] == "replace" and key in holder:
            holder[key] = step["value"]
        elif step["op"] != "test" or holder.get(key) != step["value"]:
            raise Rejected(422)
    return result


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

    def __init__(self, node_name: str) -> None:
        self.authority, self.token, self.port = trustme.CA(), "token-" + uuid.uuid4().hex, 0
        self.node_path = f"/api/v1/nodes/{node_name}"
        self.objects: dict[str, Json] = {self.node_path: {"metadata": {"name": node_name}, "status": {}}}
        self.stale_cache: dict[str, Json] | None = None  # what a list with resourceVersion=0 sees instead
        self.forbidden: set[str] = set()  # such as "create events"
        self.faults: list[Fault] = []
        self.requests: list[str] = []
        self.connections: list[socket.socket] = []
        self._lock, self._version = threading.RLock(), 0
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.verify_mode = ssl.CERT_OPTIONAL
        self.authority.issue_cert("127.0.0.1", "api.test").configure_cert(self.tls)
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
        defaults = {"metadata": {"uid": str(uuid.uuid4())}, "status": {"phase": "Pending"}}
        path = self.pod_path(pod["metadata"]["name"], pod["metadata"]["namespace"])
        return self.update(path, merge_patch(defaults, pod))

    def delete_pod(self, name: str) -> None:
        with self._lock:
            del self.objects[self.pod_path(name)]

    def pod_annotations(self, name: str, namespace: str = "default") -> dict[str, str]:
        return dict(self.objects[self.pod_path(name, namespace)]["metadata"].get("annotations", {}))

    def node_annotations(self) -> dict[str, str]:
        return dict(self.objects[self.node_path]["metadata"].get("annotations", {}))

    def annotate_node(self, annotations: Json) -> None:
        self.update(self.node_path, {"metadata": {"annotations": annotations}})

    def events(self, reason: str) -> list[str]:
        with self._lock:
            return [e["message"] for path, e in self.objects.items() if "/events/" in path and e["reason"] == reason]

    def take_fault(self, request: str) -> Fault:
        with self._lock:
            self.requests.append(request)
            fault = next((f for f in self.faults if f.times > 0 and re.search(f.match, request)), Fault())
            fault.times -= 1
            return fault

    def answer(self, method: str, url: str, content_type: str, body: Any) -> Json:
        path, _, query = url.partition("?")
        if path.endswith("/selfsubjectaccessreviews"):
            right = "{verb} {resource}".format(**body["spec"]["resourceAttributes"])
            return {"status": {"allowed": right not in self.forbidden}}
        verb = "list" if path == "/api/v1/pods" else {"GET": "get", "PATCH": "patch", "POST": "create"}[method]
        if f"{verb} {re.findall('/(nodes|pods|events)', path)[0]}" in self.forbidden:
            raise Rejected(403)
        with self._lock:
            if verb == "list":
                return {"items": self._list_pods(dict(urllib.parse.parse_qsl(query)))}
            if verb == "create":
                if (path := f"{path}/{body['metadata']['name']}") in self.objects:
                    raise Rejected(409)
                return self.update(path, body)
            if path not in self.objects:
                raise Rejected(404)
            return self.objects[path] if verb == "get" else self._patch(path, content_type, body)

    def _list_pods(self, query: dict[str, str]) -> list[Json]:
        cached = query.get("resourceVersion") == "0" and self.stale_cache
        pods = [pod for path, pod in sorted((cached or self.objects).items()) if "/pods/" in path]
        for part, field, value in re.findall(r"(\w+)\.(\w+)=([^,]*)", query["fieldSelector"]):
            pods = [pod for pod in pods if pod[part].get(field) == value]
        return pods

    def _patch(self, path: str, content_type: str, body: Any) -> Json:
        if content_type == "application/json-patch+json":
            self.objects[path] = json_patch(self.objects[path], body)
            return self.update(path, {})
        if content_type != "application/merge-patch+json":
            raise Rejected(415)
        metadata = self.objects[path]["metadata"]
        for guard, status in (("resourceVersion", 409), ("uid", 422)):
            if body["metadata"].get(guard, metadata.get(guard)) != metadata.get(guard):
                raise Rejected(status)
        return self.update(path, body)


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
        api, body = self.server.api, json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        fault = api.take_fault(f"{self.command} {urllib.parse.unquote(self.path)}")
        time.sleep(fault.delay)
        if fault.before:
            fault.before()
        known = self.headers["Authorization"] == f"Bearer {api.token}" or self.request.getpeercert()
        try:
            if fault.status or not known:
                raise Rejected(fault.status or 401)
            status, reply = 200, api.answer(self.command, self.path, self.headers["Content-Type"], body)
        except Rejected as rejected:
            status, reply = rejected.status, {"kind": "Status", "code": rejected.status}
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
        self.wfile.write(content)

    do_PATCH = do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass
