"""Finding, using and protecting credentials outside a pod. The service account's are tested in tests/e2e."""

import json
import socket
import socketserver
import threading

import pytest
import trustme

from testbed.apiserver import format_kubeconfig, inline_certificate
from testbed.process import until
from tests.allocation import whole


def log_in_as(rig, user, **cluster):
    config = json.loads(format_kubeconfig(rig.api.url, rig.api.authority, user))
    config["clusters"][0]["cluster"].update(cluster)
    rig.kubeconfig.write_text(json.dumps(config, ensure_ascii=False), "utf-8")


def test_inline_certificate_leaves_no_key_on_disk(rig):
    log_in_as(rig, inline_certificate(rig.api.authority.issue_cert("admin")))
    (rig.directory / ".kube").mkdir()
    rig.kubeconfig.rename(rig.directory / ".kube/config")
    del rig.environment["KUBECONFIG"]
    rig.environment["TMPDIR"] = str(rig.directory)
    rig.start_plugin()
    assert not [path for path in rig.directory.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]


def test_certificate_files_are_relative_to_the_kubeconfig_and_named_exactly(rig):
    directory = rig.directory / "pki"
    certificate = rig.api.authority.issue_cert("admin")
    (directory / "证书（新）").mkdir(parents=True)
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "用户：１，２.pem")
    rig.api.authority.cert_pem.write_to_path(directory / "证书（新）/ca.crt")
    rig.kubeconfig = directory / "config"
    rig.environment["KUBECONFIG"] = f"/missing:{rig.kubeconfig}"
    authority = {"certificate-authority-data": None, "certificate-authority": "证书（新）/ca.crt"}
    log_in_as(rig, {"client-certificate": "用户：１，２.pem", "client-key": "用户：１，２.pem"}, **authority)
    rig.start_plugin()
    assert len(rig.report()) == 8


def test_token_file_is_read_again_before_the_server_complains_and_no_token_is_logged(rig):
    log_in_as(rig, {"tokenFile": "token"})
    (rig.directory / "token").write_text(f"{rig.api.token}\n")
    daemon = rig.start_with_metrics("--v=9")
    (rig.directory / "token").write_text("token-second")
    rig.api.token = "token-second"
    assert rig.run_pod("job", rig.ask(0)) == [whole(0)]
    assert rig.scrape("ascend_device_plugin_api_errors_total", code=401) == []

    (rig.directory / "token").unlink()
    assert rig.run_pod("next", rig.ask(1)) == [whole(1)]
    daemon.wait_for_log("PATCH")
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
    assert socket.gethostname().lower() in rig.launch_plugin().wait_for_log("it knows no node .*set --node_name")


@pytest.fixture
def proxy():
    """A proxy that notes what it is asked, and forwards nothing."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            server.asked.append(self.rfile.readline())

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


# 0.0.0.0 reaches the stand-in too, but is no loopback address.
@pytest.mark.parametrize(
    ("host", "in_kubeconfig", "environment", "proxied"),
    [
        ("0.0.0.0", False, {"NO_PROXY": "10.0.0.0/8,.example"}, True),
        ("0.0.0.0", False, {"NO_PROXY": "10.0.0.0/8, 0.0.0.0/8"}, False),
        ("127.0.0.1", False, {}, False),
        ("127.0.0.1", True, {}, True),
        ("0.0.0.0", True, {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, False),
    ],
    ids=["environment", "exempt-network", "loopback", "kubeconfig", "in-cluster"],
)
def test_proxy_is_chosen_as_kubectl_does_but_never_inside_a_cluster(
    rig, proxy, host, in_kubeconfig, environment, proxied
):
    rig.environment |= {"HTTPS_PROXY": proxy.url, "KUBERNETES_SERVICE_PORT": str(rig.api.port), **environment}
    cluster = {"server": f"https://{host}:{rig.api.port}"}
    if in_kubeconfig:
        cluster["proxy-url"] = proxy.url
    log_in_as(rig, {"token": rig.api.token}, **cluster)
    rig.launch_plugin()
    until(lambda: proxy.asked or rig.api.requests)
    assert bool(rig.api.requests) != proxied
    assert all(line.startswith(f"CONNECT {host}:{rig.api.port} ".encode()) for line in proxy.asked)
