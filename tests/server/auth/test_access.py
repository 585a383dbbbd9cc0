"""Keys, web pages of other origins, and `--lora-root`."""

import re
import shutil
from pathlib import Path

import pytest
from aiohttp import web

import manylora
from manylora.server import app
from manylora.server.app import ROUTES
from manylora.server.auth.lora_roots import LoraRoots
from manylora.spec.errors import ManyloraError
from manylora.spec.options import ServerOptions
from tests.support.launcher import open_url

KEYS = {"api_keys": ("first", "second"), "admin_api_key": "admin"}
LOAD = "/v1/load_lora_adapter"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def knock(server, route, headers=()):
    """With a name that nothing has and a body that is no JSON, so that little can happen."""
    path = re.sub(r"\{.*?\}", "nothing", route.path)
    body = b"?" if route.method in ("POST", "PUT") else None
    with open_url(server.url + path, body, headers, route.method) as response:
        return response.status


def of(*levels):
    return [route for route in ROUTES if route.access in levels]


def load(server, path, headers=()):
    status, reply = server.fetch(LOAD, {"lora_name": "x", "lora_path": str(path)}, headers)
    if status == 200:
        assert server.fetch("/v1/unload_lora_adapter", {"lora_name": "x"}, headers)[0] == 200
    return status, reply


@pytest.fixture
def beyond_loopback(monkeypatch):
    monkeypatch.setattr(app, "is_loopback", lambda address: False)


def test_which_routes_are_open_and_which_change_adapters():
    for route in of("open"):
        is_page = route.handler.__module__.startswith("manylora.server.page")
        assert route.method == "GET", route
        probes = ("/health", "/health_generate", "/ready", "/liveness")
        assert is_page or route.path in (*probes, "/metrics")
    changing = [each for each in ROUTES if "adapter" in each.path and each.method != "GET"]
    assert changing == of("admin", "owner") and len(changing) >= 4


def test_every_route_takes_the_keys_that_it_should(tiny):
    takes = {"api": {"first", "second", "admin"}}
    with tiny.listen(**KEYS) as server:
        served = {(each.method, each.resource.canonical) for each in server.app.router.routes()}
        assert len({each for each in served if each[0] != "HEAD"}) == len(ROUTES)
        for route in ROUTES:
            for key in (None, "", "firs", "first ,", "FIRST", "é", "first", "second", "admin"):
                status = knock(server, route, () if key is None else bearer(key))
                admitted = route.access == "open" or key in takes.get(route.access, {"admin"})
                assert (status != 401) == admitted and status not in (403, 500), (route, key)
        assert server.fetch("/v1/models", None, {"Authorization": "bearer  first"})[0] == 200
        assert server.fetch("/v1/models", None, {"Authorization": "Basic first"})[0] == 401
        with open_url(f"{server.url}/v1/models", method="HEAD") as response:
            assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")


@pytest.mark.parametrize(
    ("options", "loopback", "key", "control", "admin"),
    [
        ({}, True, None, None, None),
        ({}, False, None, None, 403),
        ({"open_admin": True}, False, None, None, None),
        ({"api_keys": ("k",)}, True, "k", None, 403),
        ({"api_keys": ("k",), "open_admin": True}, True, None, 401, 401),
        ({"api_keys": ("k",), "open_admin": True}, False, "k", None, None),
        ({"admin_api_key": "k", "open_admin": True}, True, None, 401, 401),
        ({"admin_api_key": "k"}, False, "k", None, None),
    ],
)
def test_who_may_control_and_change(tiny, monkeypatch, options, loopback, key, control, admin):
    monkeypatch.setattr(app, "is_loopback", lambda address: loopback)
    with tiny.listen(**options) as server:
        for route in of("control", "admin", "owner"):
            status = knock(server, route, bearer(key) if key else ())
            refusal = status if status in (401, 403) else None
            assert refusal == (control if route.access == "control" else admin), route


def test_the_refusal_names_both_switches(tiny, beyond_loopback):
    with tiny.listen() as server:
        message = load(server, tiny.files / "a")[1]["message"]
    assert "--admin-api-key" in message and "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in message


@pytest.mark.parametrize("options", [{}, {"open_admin": True}, KEYS])
def test_other_origins_are_kept_out_whatever_the_keys(tiny, options):
    with tiny.listen(**options) as server:
        for page in ({"Origin": "https://page.example"}, {"Sec-Fetch-Site": "same-site"}):
            for route in of("control", "admin"):
                assert knock(server, route, page | bearer("admin")) == 403, route
        rebound = {"Host": "page.example", "Origin": "http://page.example"}
        assert load(server, tiny.files / "a", rebound)[0] == (401 if options is KEYS else 403)
        behind_a_proxy = {"Origin": "https://ours.example", "Sec-Fetch-Site": "same-origin"}
        assert load(server, tiny.files / "a", behind_a_proxy | bearer("admin"))[0] == 200


def test_options_needs_no_key_and_grants_nothing(tiny):
    asking = {"Origin": "https://page.example", "Access-Control-Request-Method": "POST"}
    with tiny.listen(**KEYS) as server, open_url(server.url + LOAD, None, asking, "OPTIONS") as got:
        assert (got.status, got.headers["Allow"]) == (204, "POST")
        assert not [name for name in got.headers if name.lower().startswith("access-control")]


@pytest.mark.parametrize(
    "keys", [{"api_keys": ("",)}, {"admin_api_key": ""}, {"api_keys": ("a\r",)}]
)
def test_a_key_that_no_client_could_send_stops_the_launch(keys):
    with pytest.raises(ManyloraError, match="key"):
        ServerOptions(**keys)


def test_in_a_cluster_callers_on_loopback_count_as_remote(tiny, monkeypatch):
    monkeypatch.setenv("MANYLORA_REPLICA", "{}")
    with tiny.listen() as server:
        assert load(server, tiny.files / "a", {})[0] == 403


@pytest.fixture
def root(tiny, tmp_path):
    root, outside = tmp_path / "root", shutil.copytree(tiny.files / "a", tmp_path / "root2/a")
    shutil.copytree(outside, root / "a")
    (root / "alias").symlink_to(root / "a")
    (root / "exit").symlink_to(outside.parent)
    (root / "linked").mkdir()
    for file in outside.iterdir():
        (root / "linked" / file.name).symlink_to(file)
    return root


def test_a_path_must_stay_within_the_roots_and_reveals_nothing(tiny, root):
    with tiny.listen(lora_roots=(str(tiny.files / "head"), str(root))) as server:
        for path in (root / "a", root / "alias", f"{root}/a/../a/", tiny.files / "head"):
            assert load(server, path)[0] == 200
        assert load(server, root / "b")[0] == 404
        assert load(server, root / "linked")[0] == 403
        for folder in (f"{root}2", f"{root}/../root2", f"{root}/exit"):
            there, missing = (load(server, f"{folder}/{name}") for name in "ab")
            assert there[0] == missing[0] == 403
            assert there[1]["message"].replace("/a'", "/b'") == missing[1]["message"]
        for route in of("admin"):  # each that takes a path
            if route.method == "PUT" or route.path.endswith("/load_lora_adapter"):
                path = f"{root}2/a"
                fields = {"lora_name": "x", "lora_path": path}
                body = {"source": path} if route.method == "PUT" else fields
                url = server.url + re.sub(r"\{.*?\}", "x", route.path)
                with open_url(url, body, method=route.method) as response:
                    assert response.status >= 400 and b"--lora-root" in response.read()
    assert "x" not in tiny.frontend.registry


def test_beyond_loopback_a_path_needs_a_root(tiny, root, beyond_loopback):
    with tiny.listen(open_admin=True) as server:
        status, reply = load(server, root / "a")
        assert status == 403 and "needs --lora-root" in reply["message"]
    with tiny.listen(open_admin=True, lora_roots=(str(root),)) as server:
        assert load(server, root / "a")[0] == 200


def test_a_hub_id_is_never_a_folder_outside_the_roots(root, monkeypatch):
    monkeypatch.chdir(root.parent)
    roots = LoraRoots(["root"])
    assert roots.confine("root/a") == str(root / "a")
    for source in ("root2/a", "root2/b", "root/b"):
        assert roots.confine(source) == f"{source}@main"
    Path("root2/a@v1").mkdir()
    for source in ("root2/a@v1", "root2/a@v1/../a", "~", "/"):
        with pytest.raises(web.HTTPForbidden):
            roots.confine(source)
    with pytest.raises(ManyloraError, match="not a folder"):
        LoraRoots(["misspelt"])


def test_nothing_that_is_received_can_be_unpickled():
    """A `.bin` file is the exception, and has its own tests."""
    unpickling = re.compile(
        r"pickle\.(load|Unpickler)|from \w*pickle|recv_pyobj|dist\.\w+_object|\bweights_only=False"
    )
    sources = [*Path(manylora.__file__).parent.rglob("*.py")]
    assert len(sources) > 50
    assert [path for path in sources if unpickling.search(path.read_text())] == []
