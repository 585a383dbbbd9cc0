"""TLS, CORS and a root path."""

import datetime
import http.client
import ipaddress
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from manylora.server.app import ROUTES
from manylora.spec.errors import ManyloraError
from tests.support.deadlines import TIMEOUT
from tests.support.launcher import open_url

PAGE = "https://page.example"
STREAM = {"prompt": "a", "max_tokens": 2, "stream": True}


def save_identity(folder, name, password=None):
    """Write a self-signed certificate for 127.0.0.1 and its key, and return their paths."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    encryption = serialization.NoEncryption()
    if password:
        encryption = serialization.BestAvailableEncryption(password)
    pem = serialization.Encoding.PEM
    paths = folder / f"{name}.crt", folder / f"{name}.key"
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    return tuple(map(str, paths))


def stream_over_tls(server, trusted, identity=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(trusted)
    if identity:
        context.load_cert_chain(*identity)
    address = server.url.removeprefix("https://")
    connection = http.client.HTTPSConnection(address, timeout=TIMEOUT, context=context)
    try:
        connection.request("POST", "/v1/completions", b'{"prompt": "a", "stream": true}')
        return connection.getresponse().read()
    finally:
        connection.close()


def test_the_port_speaks_only_https(tiny, tmp_path):
    certificate, key = save_identity(tmp_path, "server", b"secret")
    files = {"ssl_certfile": certificate, "ssl_keyfile": key}
    with tiny.listen(**files, ssl_keyfile_password="secret") as server:
        assert stream_over_tls(server, certificate).endswith(b"data: [DONE]\n\n")
        with pytest.raises(OSError):
            open_url(server.url.replace("https:", "http:") + "/health")
    for wrong, flag in (
        ({}, "--ssl-keyfile-password"),
        ({"ssl_certfile": str(tmp_path / "absent")}, "--ssl-certfile"),
        ({"ssl_keyfile_password": "secret", "ssl_ciphers": "none such"}, "--ssl-ciphers"),
        ({"ssl_keyfile_password": "secret", "ssl_ca_certs": key}, "--ssl-ca-certs"),
    ):
        with pytest.raises(ManyloraError, match=flag), tiny.listen(**files | wrong):
            pass


def test_clients_can_be_made_to_show_a_certificate(tiny, tmp_path):
    certificate, key = save_identity(tmp_path, "server")
    known, unknown = (save_identity(tmp_path, name) for name in ("known", "unknown"))
    files = {"ssl_certfile": certificate, "ssl_keyfile": key, "ssl_ca_certs": known[0]}
    with tiny.listen(**files, ssl_cert_reqs=2) as server:
        assert b"[DONE]" in stream_over_tls(server, certificate, known)
        for identity in (None, unknown):
            with pytest.raises(OSError):
                stream_over_tls(server, certificate, identity)


def cors(server, path, body=None, method=None, **headers):
    """The status, and the CORS headers without their prefix."""
    headers = {"Origin": PAGE} | {name.replace("_", "-"): text for name, text in headers.items()}
    with open_url(server.url + path, body, headers, method) as response:
        response.read()
    named = response.headers.items()
    prefix = "Access-Control-"
    return response.status, {x.removeprefix(prefix): y for x, y in named if x.startswith(prefix)}


def preflight(server, method="POST", **headers):
    asked = {"Access_Control_Request_Method": method}
    asked |= {"Access_Control_Request_Headers": "authorization,content-type, x-other"}
    return cors(server, "/v1/completions", method="OPTIONS", **asked | headers)[1]


def test_only_listed_origins_may_read_replies_streams_and_errors(tiny):
    assert cors(tiny, "/v1/completions", STREAM) == (200, {})
    with tiny.listen(allowed_origins=(PAGE,), api_keys=("key",)) as server:
        granted = preflight(server)
        assert (granted["Allow-Origin"], granted["Allow-Methods"]) == (PAGE, "POST")
        assert granted["Allow-Headers"] == "authorization, content-type, x-other"
        assert "Allow-Credentials" not in granted
        for key, status in (("key", 200), ("wrong", 401)):
            found, headers = cors(server, "/v1/completions", STREAM, X_Api_Key=key)
            assert (found, headers["Allow-Origin"]) == (status, PAGE)
        for other in (f"{PAGE}.evil.example", "http://page.example", "null"):
            assert preflight(server, Origin=other) == {}
            assert cors(server, "/health", Origin=other) == (200, {})


def test_methods_headers_and_credentials_are_as_listed(tiny):
    listed = {"allowed_methods": ("GET",), "allowed_headers": ("Authorization",)}
    with tiny.listen(allowed_origins=("*",), allow_credentials=True, **listed) as server:
        assert preflight(server, "POST") == {}
        granted = preflight(server, "GET")
        assert granted["Allow-Headers"] == "authorization, content-type"
        assert (granted["Allow-Origin"], granted["Allow-Credentials"]) == (PAGE, "true")
        assert cors(server, "/health", Origin="http://\xe9") == (200, {})


@pytest.mark.parametrize("origin", ["*", PAGE])
def test_no_allowed_page_may_control_the_server_or_change_adapters(tiny, origin):
    with tiny.listen(allowed_origins=(origin,), root_path="/llm") as server:
        for route in ROUTES:
            if route.access in ("control", "admin"):
                path = route.path.partition("{")[0] + "x" * ("{" in route.path)
                assert cors(server, path, method=route.method)[0] == 403, route


def test_routes_answer_with_the_root_path_and_without_it(tiny):
    with tiny.listen(root_path="/llm/v2", api_keys=("none",)) as server:
        assert server.url.endswith("/llm/v2") and server.client.models.retrieve("a").id == "a"
        key = {"X-Api-Key": "none"}
        assert server.fetch("/openapi.json", None, key)[1]["servers"] == [{"url": "/llm/v2"}]
        for base in (server.url, server.url.removesuffix("/llm/v2")):
            for headers, status in ((key, 200), ({}, 401)):
                with open_url(f"{base}/v1/models", None, headers) as response:
                    assert response.status == status
        with open_url(server.url) as response:
            assert response.url == f"{server.url}/" and b"<html" in response.read()


def test_a_replica_refuses_what_its_cluster_could_not_follow(tiny, monkeypatch):
    monkeypatch.setenv("MANYLORA_REPLICA", "{}")
    with pytest.raises(ManyloraError, match="in front of the cluster"), tiny.listen(root_path="/a"):
        pass
