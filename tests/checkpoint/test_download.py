"""Downloads of a base model, by the hub's real client from a mock hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download

from manylora.checkpoint.source import SINGLE, locate
from manylora.frontend.base_model import Base
from manylora.spec.errors import ModelError
from manylora.spec.settings import Settings

COMMIT = "c" * 40
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `files` as any repository, notes what is `fetched`, and breaks off those in `cut`."""
    files = {"config.json": json.dumps(CONFIG).encode(), SINGLE: b"weights" * 100}
    hub = SimpleNamespace(files=files, fetched=[], cut=set())

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            if "/tree/" in self.path:
                listed = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
                data = json.dumps(listed).encode()
            elif self.path.startswith("/api/"):
                listed = [{"rfilename": each} for each in files]
                data = json.dumps({"id": "org/m", "sha": COMMIT, "siblings": listed}).encode()
            else:
                data = files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return name, data

        def do_GET(self):
            name, data = self.do_HEAD()
            hub.fetched.append(name)
            self.wfile.write(data[: len(data) // 2] if name in hub.cut else data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        server.shutdown()


@pytest.mark.parametrize("name", ["config.json", SINGLE])
def test_a_download_that_is_cut_off_says_so_and_can_be_repeated(hub, name):
    hub.cut = {name}
    with pytest.raises(ModelError, match=r"download of org/m was cut off: .+ start again"):
        locate("org/m", weights=True)
    hub.cut = set()
    assert (locate("org/m", weights=True) / name).read_bytes() == hub.files[name]
    assert name == "config.json" or hub.fetched.count("config.json") == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "FP8"}}),
        ("config.json", CONFIG | {"quantization_config": {"quant_algo": "NVFP4"}}),
        ("config.json", CONFIG | {"quantization_config": {"quant_method": "modelopt"}}),
    ],
)
def test_modelopt_is_refused_by_name_before_the_weights_are_fetched(hub, name, content):
    hub.files[name] = json.dumps(content).encode()
    with pytest.raises(ModelError, match="quantized by NVIDIA ModelOpt"):
        Base(Settings(model="org/m", device="cpu"))
    assert name in hub.fetched and SINGLE not in hub.fetched
