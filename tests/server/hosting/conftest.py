import uuid

import pytest

from tests.server.conftest import TinyServer
from tests.support.hosting import Client
from tests.support.tiny import save_adapter


@pytest.fixture(scope="session")
def folders(tiny):
    """Eight adapters that all differ."""
    return [save_adapter(tiny.files / f"v{i}", tiny.files / "base", seed=50 + i) for i in range(8)]


@pytest.fixture(scope="session")
def hosted(tiny):
    """A server of its own, since the first tenant changes who may call it."""
    server = TinyServer(tiny.files)
    options = {"admin_api_key": "admin", "api_keys": ("plain",), "fetch_adapters": True}
    with server.listen(**options, lora_roots=(str(tiny.files),)) as with_keys:
        yield with_keys
    server.close()


@pytest.fixture
def admin(hosted):
    return Client(hosted.url, "admin")


@pytest.fixture
def new_tenant(admin):
    """Makes a tenant with a new id, and returns a client with its key."""
    return lambda **settings: admin.new_tenant(f"t{uuid.uuid4().hex[:8]}", **settings)
