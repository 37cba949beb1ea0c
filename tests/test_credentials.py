"""Finding, using and protecting credentials outside a pod. The service account's are tested in tests/e2e."""

import json
import socket
import socketserver
import threading

import pytest
import trustme

from testbed.apiserver import format_kubeconfig, inline_certificate
from testbed.process import until


def log_in_as(rig, user, **cluster):
    config = json.loads(format_kubeconfig(rig.api.url, rig.api.authority, user))
    config["clusters"][0]["cluster"].update(cluster)
    rig.kubeconfig.write_text(json.dumps(config))


def test_inline_certificate_leaves_no_key_on_disk(rig):
    log_in_as(rig, inline_certificate(rig.api.authority.issue_cert("admin")))
    (rig.folder / ".kube").mkdir()
    rig.kubeconfig.rename(rig.folder / ".kube/config")
    del rig.environment["KUBECONFIG"]
    rig.environment["TMPDIR"] = str(rig.folder)
    rig.start_plugin()
    assert not [path for path in rig.folder.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]


def test_certificate_files_are_relative_to_the_kubeconfig(rig):
    folder, certificate = rig.folder / "pki", rig.api.authority.issue_cert("admin")
    folder.mkdir()
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "user.pem")
    rig.api.authority.cert_pem.write_to_path(folder / "ca.pem")
    rig.kubeconfig = folder / "config"
    rig.environment["KUBECONFIG"] = f"/missing:{rig.kubeconfig}"
    authority = {"certificate-authority-data": None, "certificate-authority": "ca.pem"}
    log_in_as(rig, {"client-certificate": "user.pem", "client-key": "user.pem"}, **authority)
    rig.start_plugin()
    assert len(rig.report()) == 8


def test_token_file_rotates_and_no_token_is_logged(rig):
    log_in_as(rig, {"tokenFile": "token"})
    (rig.folder / "token").write_text(f"{rig.api.token}\n")
    daemon = rig.start_plugin("--v=9")
    rig.api.token = "token-second"
    (rig.folder / "token").write_text("token-second")
    assert rig.run_pod("job", rig.ask(0)) == [{"ASCEND_VISIBLE_DEVICES": "0"}]
    assert "PATCH" in daemon.log()
    assert "token-" not in daemon.log()


def test_server_with_another_authority_is_not_trusted(rig):
    rig.kubeconfig.write_text(format_kubeconfig(rig.api.url, trustme.CA(), {"token": rig.api.token}))
    rig.launch_plugin().wait_for_log("CERTIFICATE_VERIFY_FAILED")
    assert rig.api.requests == []


@pytest.mark.parametrize(
    ("user", "complaint"),
    [
        ({"exec": {"command": "aws"}}, "exec is a credential plugin, which is not supported; use a token"),
        ({"tokenFile": "absent"}, "absent: No such file"),
        ({"client-certificate-data": "c2VjcmV0"}, "unusable server, certificate or key"),
    ],
)
def test_unusable_credentials_get_one_line(rig, user, complaint):
    log_in_as(rig, user)
    process = rig.launch_plugin()
    assert process.wait() == 1
    assert [complaint in line for line in process.log().splitlines()] == [True]


def test_node_name_falls_back_to_the_host_name_and_an_unknown_one_is_named(rig):
    del rig.environment["NODE_NAME"]
    assert socket.gethostname().lower() in rig.launch_plugin().wait_for_log("it knows no node .* set --node_name")


@pytest.mark.parametrize("in_cluster", [False, True])
def test_proxy_is_used_only_outside_a_cluster(rig, in_cluster):
    asked = []

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        rig.environment["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy.server_address[1]}"
        if in_cluster:
            rig.environment |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(rig.api.port)}
        log_in_as(rig, {"token": rig.api.token}, **{"proxy-url": rig.environment["HTTPS_PROXY"]})
        try:
            rig.launch_plugin()
            until(lambda: asked or rig.report())
        finally:
            proxy.shutdown()
    assert {line.split()[0] for line in asked} == (set() if in_cluster else {b"CONNECT"})
