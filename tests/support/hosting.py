"""A client with one key, for tests of tenants and versions."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from manylora.adapters.storage.adapter_files import CONFIG, WEIGHTS
from tests.support.launcher import open_url, strict_json

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


@dataclass
class Reply:
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return strict_json(self.text)

    def ok(self):
        assert self.status == 200, self.text
        return self.json


def upload_body(folder, files=(), **switches):
    """A multipart body with an adapter's files, and its header."""
    parts = {
        "config": (folder / CONFIG).read_bytes(),
        "weights": (folder / WEIGHTS[0]).read_bytes(),
    }
    parts |= {name: str(value).encode() for name, value in switches.items()}
    parts |= files
    head = b'--edge\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    body = b"".join(head % name.encode() + data + b"\r\n" for name, data in parts.items())
    return body + b"--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"}


@dataclass
class Client:
    url: str
    key: str | None
    id: str | None = None  # of its tenant
    key_id: str | None = None

    def open(self, method, path, body=None, headers=None):
        authorization = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        url = self.url + quote(path, safe="/?=&")
        return open_url(url, body, authorization | (headers or {}), method)

    def call(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as response:
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path):
        return self.call("GET", path).ok()

    def new_tenant(self, id, **settings):
        self.call("PUT", f"/v1/tenants/{id}", settings).ok()
        made = self.call("POST", f"/v1/tenants/{id}/keys").ok()
        return Client(self.url, made["key"], id, made["id"])

    def put(self, name, **body):
        return self.call("PUT", f"/v1/adapters/{name}", body)

    def upload(self, name, folder, **switches):
        return self.call("PUT", f"/v1/adapters/{name}", *upload_body(folder, **switches))

    def delete(self, name):
        return self.call("DELETE", f"/v1/adapters/{name}")

    def complete(self, model, **fields):
        body = {"model": model, "prompt": "in the night", "max_tokens": 2, "ignore_eos": True}
        return self.call("POST", "/v1/completions", body | fields)

    def digest(self, model, **fields):
        """The digest of the version that answers."""
        return self.complete(model, **fields).ok()["adapter_digest"]

    def names(self):
        return [card["id"] for card in self.get("/v1/adapters")["data"]]

    def versions(self, name):
        return [each["digest"] for each in self.get(f"/v1/adapters/{name}")["versions"]]

    def used(self, query=""):
        """The sums of the four counts."""
        rows = self.get(f"/v1/usage?{query}")["data"]
        return [sum(row[count] for row in rows) for count in COUNTS]
