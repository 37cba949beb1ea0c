"""Proxies that make the real API server and the real kubelet slow, for the plugin alone."""

from __future__ import annotations

import select
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from testbed.cluster.cluster import DEVICE_PLUGINS, NODE_IP, POD_RESOURCES_SOCKET, SERVICE_IP


class DistantApiServer(socketserver.ThreadingTCPServer):
    """Passes TLS through untouched, and delays what the client sends. Owns its listening socket and thread."""

    daemon_threads = True

    def __init__(self, delay_seconds: float) -> None:
        super().__init__((NODE_IP, 0), ApiConnection)  # the API server's certificate names this address too
        self.delay_seconds = delay_seconds
        self.url = f"https://{NODE_IP}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class ApiConnection(socketserver.BaseRequestHandler):
    server: DistantApiServer

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection((SERVICE_IP, 443)) as upstream:
            while True:
                source = select.select([self.request, upstream], [], [])[0][0]
                if source is self.request:
                    time.sleep(self.server.delay_seconds)
                data = source.recv(1 << 20)
                if not data:
                    return
                target = upstream if source is self.request else self.request
                target.sendall(data)


class SlowPodResources:
    """A kubelet root whose `List` answers late, and whose device-plugins/ is the real one. Owns a gRPC server."""

    def __init__(self, root: Path, delay_seconds: float) -> None:
        (root / "pod-resources").mkdir(parents=True)
        (root / "device-plugins").symlink_to(DEVICE_PLUGINS)
        self.root = root
        self.calls = 0
        self._delay_seconds = delay_seconds
        self._server = grpc.server(ThreadPoolExecutor(8))
        for service in ("v1.PodResourcesLister", "v1alpha1.PodResourcesLister"):
            handler: Any = grpc.unary_unary_rpc_method_handler(partial(self._forward, f"/{service}/List"))
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"List": handler})])
        self._server.add_insecure_port(f"unix:{root}/pod-resources/kubelet.sock")
        self._server.start()

    def _forward(self, method: str, request: bytes, context: grpc.ServicerContext) -> bytes:
        with grpc.insecure_channel(f"unix:{POD_RESOURCES_SOCKET}") as channel:
            call: Any = channel.unary_unary(method)
            try:
                reply: bytes = call(request)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details() or "")
        self.calls += 1
        time.sleep(self._delay_seconds)
        return reply

    def close(self) -> None:
        self._server.stop(0).wait()
