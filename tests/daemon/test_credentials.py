"""Finding, using and protecting credentials. A real service account is tested in tests/e2e."""

import base64
import json
import select
import socket
import socketserver
import threading
from contextlib import suppress

import pytest
import trustme

from testbed.standins.apiserver import format_kubeconfig, inline_certificate
from testbed.standins.process import until
from tests.allocation import whole
from tests.preludes import resolve_every_host_to_the_api_server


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


# --- Whom the plugin trusts ---


def present(rig, certificate):
    certificate.configure_cert(rig.api.tls)


def trust(rig, pem, **cluster):
    cluster["certificate-authority-data"] = base64.b64encode(pem.bytes()).decode()
    log_in_as(rig, {"token": rig.api.token}, **cluster)


def assert_served(rig):
    """Fails at once if the plugin rejects the server."""
    plugin = rig.launch_plugin()
    until(lambda: rig.report() or "CERTIFICATE_VERIFY_FAILED" in plugin.log() or plugin.popen.poll() is not None)
    assert len(rig.report()) == 8
    return plugin


def assert_not_trusted(rig):
    plugin = rig.launch_plugin()
    until(lambda: rig.api.requests or "CERTIFICATE_VERIFY_FAILED" in plugin.log())
    assert rig.api.requests == []


def read_refusal(rig):
    """The one line with which the plugin exits."""
    plugin = rig.launch_plugin()
    until(lambda: plugin.popen.poll() is not None or rig.api.requests or "WARNING" in plugin.log())
    assert rig.api.requests == []
    (line,) = plugin.log().splitlines()
    assert plugin.wait() == 1
    return line


@pytest.mark.parametrize("anchor", ["root", "department", "cluster", "server"])
def test_any_certificate_of_the_servers_chain_may_be_the_trust_anchor(rig, anchor):
    root = trustme.CA()
    department = root.create_child_ca()
    cluster = department.create_child_ca()
    server = cluster.issue_cert("127.0.0.1")
    present(rig, server)
    pems = {"root": root.cert_pem, "department": department.cert_pem, "cluster": cluster.cert_pem}
    trust(rig, {**pems, "server": server.cert_chain_pems[0]}[anchor])
    assert_served(rig)


def test_service_accounts_authority_may_be_an_intermediate_one(rig):
    cluster = trustme.CA().create_child_ca()
    present(rig, cluster.issue_cert("127.0.0.1"))
    account = rig.directory / "serviceaccount"
    account.mkdir()
    cluster.cert_pem.write_to_path(account / "ca.crt")
    (account / "token").write_text(rig.api.token)
    del rig.environment["KUBECONFIG"]
    rig.environment |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(rig.api.port)}
    rig.set_constants(SERVICE_ACCOUNT=repr(str(account)))
    assert_served(rig)


def test_server_of_another_cluster_under_the_same_root_is_not_trusted(rig):
    root = trustme.CA()
    present(rig, root.create_child_ca().issue_cert("127.0.0.1"))
    trust(rig, root.create_child_ca().cert_pem)
    assert_not_trusted(rig)


def skip_verification(rig, value):
    present(rig, trustme.CA().issue_cert("another.example"))
    cluster = {"certificate-authority-data": None, "insecure-skip-tls-verify": value}
    log_in_as(rig, {"token": rig.api.token}, **cluster)


def test_insecure_skip_tls_verify_accepts_any_server_with_one_warning(rig):
    skip_verification(rig, True)
    plugin = assert_served(rig)
    rig.wait_for_registration(1)
    assert rig.run_pod("job", rig.ask(0)) == [whole(0)]
    plugin.stop()
    assert ["WARNING" in line for line in plugin.log().splitlines() if "insecure-skip-tls-verify" in line] == [True]


def test_insecure_skip_tls_verify_that_is_false_skips_nothing(rig):
    skip_verification(rig, False)
    assert_not_trusted(rig)


def test_insecure_skip_tls_verify_beside_an_authority_is_refused_as_by_kubectl(rig):
    trust(rig, rig.api.authority.cert_pem, **{"insecure-skip-tls-verify": True})
    assert "insecure-skip-tls-verify" in read_refusal(rig)


@pytest.mark.parametrize("name", ["kubernetes.example", "192.0.2.10"])
@pytest.mark.parametrize("is_proxied", [False, True], ids=["direct", "proxied"])
def test_tls_server_name_is_the_name_that_the_certificate_must_have(rig, proxy, name, is_proxied):
    resolve_every_host_to_the_api_server(rig)
    present(rig, rig.api.authority.issue_cert(name))
    proxy.forwards = True
    cluster = {"tls-server-name": name, "proxy-url": proxy.url if is_proxied else None}
    trust(rig, rig.api.authority.cert_pem, **cluster)
    assert_served(rig)
    assert {line.split()[1].decode() for line in proxy.asked} == (
        {f"127.0.0.1:{rig.api.port}"} if is_proxied else set()
    )


def test_certificate_for_the_address_does_not_do_once_tls_server_name_is_set(rig):
    resolve_every_host_to_the_api_server(rig)
    trust(rig, rig.api.authority.cert_pem, **{"tls-server-name": "kubernetes.example"})
    assert_not_trusted(rig)


def test_token_may_be_longer_than_any_value_of_a_config(rig):
    rig.api.token = "token-" + "a" * 2000
    log_in_as(rig, {"token": rig.api.token})
    assert_served(rig)


# --- Proxies ---


class ProxyHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked.append(self.rfile.readline())
        if not self.server.forwards:
            return
        while self.rfile.readline().strip():
            pass
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.api_port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {self.request: upstream, upstream: self.request}
            while True:
                source = select.select(list(peers), [], [])[0][0]
                data = source.recv(1 << 16)
                if not data:
                    return
                peers[source].sendall(data)


@pytest.fixture
def proxy(rig):
    """A proxy that notes what it is asked. Once `forwards` is set, its tunnels all lead to the rig's API server."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.daemon_threads = True
        server.asked = []
        server.forwards = False
        server.api_port = rig.api.port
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


def aim_at(rig, address, **cluster):
    """The API server has this address, as far as the plugin can tell."""
    resolve_every_host_to_the_api_server(rig)
    present(rig, rig.api.authority.issue_cert("lb.corp.example", "192.0.2.10", "2001:db8::1"))
    log_in_as(rig, {"token": rig.api.token}, server=f"https://{address}", **cluster)


def goes_through(proxy, rig):
    rig.launch_plugin()
    until(lambda: proxy.asked or rig.api.requests)
    return bool(proxy.asked)


# The rules are those of Go's httpproxy package, which kubectl uses.
@pytest.mark.parametrize(
    ("address", "no_proxy", "is_exempt"),
    [
        ("lb.corp.example:6443", "lb.corp.example:6443", True),
        ("lb.corp.example:6443", "lb.corp.example:443", False),
        ("lb.corp.example", "lb.corp.example:443", True),
        ("lb.corp.example:6443", "other.example, LB.Corp.Example ,", True),
        ("lb.corp.example:6443", "corp.example", True),
        ("lb.corp.example:6443", "orp.example", False),
        ("lb.corp.example:6443", ".corp.example:6443", True),
        ("lb.corp.example:6443", "*.corp.example", True),
        ("lb.corp.example:6443", ".lb.corp.example", False),
        ("lb.corp.example:6443", "other.example,*", True),
        ("lb.corp.example:6443", ":6443,[,192.0.2.0/99,a:b", False),
        ("192.0.2.10:6443", "192.0.2.10", True),
        ("192.0.2.10:6443", "192.0.2.10:6443", True),
        ("192.0.2.10:6443", "192.0.2.10:443", False),
        ("192.0.2.10:6443", "2.10", False),
        ("[2001:db8::1]:6443", "2001:db8:0::1", True),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443", True),
        ("[2001:db8::1]:6443", "192.0.2.0/24,2001:db8::/32", True),
    ],
)
def test_no_proxy_is_read_as_kubectl_reads_it(rig, proxy, address, no_proxy, is_exempt):
    rig.environment |= {"HTTPS_PROXY": proxy.url, "NO_PROXY": no_proxy}
    aim_at(rig, address)
    assert goes_through(proxy, rig) != is_exempt


@pytest.mark.parametrize(("upper_case", "is_exempt"), [("", True), ("other.example", False)])
def test_no_proxy_in_lower_case_counts_only_if_the_upper_case_one_is_empty(rig, proxy, upper_case, is_exempt):
    rig.environment |= {"https_proxy": proxy.url, "no_proxy": "lb.corp.example", "NO_PROXY": upper_case}
    aim_at(rig, "lb.corp.example:6443")
    assert goes_through(proxy, rig) != is_exempt


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "https"])
@pytest.mark.parametrize("source", ["HTTPS_PROXY", "proxy-url"])
def test_proxy_that_does_not_speak_plain_http_is_refused_and_gets_no_password(rig, proxy, scheme, source):
    url = proxy.url.replace("http://", f"{scheme}://me:secret-word@")
    if source == "HTTPS_PROXY":
        rig.environment[source] = url
    aim_at(rig, "lb.corp.example:6443", **{"proxy-url": url if source == "proxy-url" else None})
    line = read_refusal(rig)
    assert "proxy" in line.lower() and "http://" in line
    assert "secret-word" not in line
    assert proxy.asked == []


def test_such_a_proxy_does_no_harm_if_the_server_is_exempt(rig, proxy):
    rig.environment |= {"HTTPS_PROXY": proxy.url.replace("http", "socks5"), "NO_PROXY": "lb.corp.example"}
    aim_at(rig, "lb.corp.example:6443")
    assert not goes_through(proxy, rig)


def test_proxy_without_a_scheme_speaks_plain_http(rig, proxy):
    rig.environment["HTTPS_PROXY"] = proxy.url.removeprefix("http://")
    aim_at(rig, "lb.corp.example:6443")
    assert goes_through(proxy, rig)


def test_kubeconfig_variable_that_holds_the_files_content_is_not_logged(rig):
    rig.environment["KUBECONFIG"] = rig.kubeconfig.read_text()
    process = rig.launch_plugin()
    assert process.wait() == 1
    assert rig.api.token not in process.log()
