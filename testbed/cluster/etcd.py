"""Writes pods straight into the real cluster's etcd. Through the API server, thousands would take minutes."""

from __future__ import annotations

import base64
import http.client
import json
import uuid
from collections.abc import Sequence
from contextlib import closing

from testbed.standins.scheduler import Json

PODS_IN_ONE_REQUEST = 40  # etcd takes 1.5 MiB at most


def encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def call(method: str, request: Json) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", 2379, timeout=60)) as connection:
        connection.request("POST", f"/v3/kv/{method}", json.dumps(request))
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"etcd refused {method}: {response.read().decode()}")


def format_put(pod: Json) -> Json:
    metadata = {**pod["metadata"], "resourceVersion": ""}
    key = f"/registry/pods/{metadata['namespace']}/{metadata['name']}"
    return {"key": encode(key), "value": encode(json.dumps({**pod, "metadata": metadata}))}


def store_pod(pod: Json) -> None:
    """Also in a state that the API server only passes through."""
    call("put", format_put(pod))


def store_copies(pod: Json, names: Sequence[str]) -> None:
    """Store a pod that the API server gave, status and all, again under each of these names."""
    for start in range(0, len(names), PODS_IN_ONE_REQUEST):
        puts = []
        for name in names[start : start + PODS_IN_ONE_REQUEST]:
            metadata = {**pod["metadata"], "name": name, "uid": str(uuid.uuid4())}
            puts.append({"requestPut": format_put({**pod, "metadata": metadata})})
        call("txn", {"success": puts})


def remove_pods(namespace: str, name_prefix: str) -> None:
    first = f"/registry/pods/{namespace}/{name_prefix}"
    call("deleterange", {"key": encode(first), "range_end": encode(f"{first}~")})  # no name has a later character
