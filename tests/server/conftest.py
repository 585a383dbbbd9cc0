import copy
import json
import shutil
from contextlib import AsyncExitStack, contextmanager

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from manylora.frontend.frontend import Frontend
from manylora.frontend.library.background import Background
from manylora.server.app import listening
from manylora.spec.messages import Output
from manylora.spec.options import ServerOptions
from manylora.spec.settings import Settings
from tests.support.deadlines import with_deadline
from tests.support.launcher import fetch, openai_client
from tests.support.text import save_tokenizer
from tests.support.tiny import PROJECTIONS, save_adapter, save_model


class BackgroundWithDeadline(Background):
    def run(self, work):
        return super().run(with_deadline(work))


class TinyServer:
    """A real server on loopback, but in this process, so that tests can ask its engine."""

    def __init__(self, files, **more):
        self.files = files
        settings = Settings(
            model=str(files / "base"),
            device="cpu",
            max_num_batched_tokens=64,
            pool_size=300 * 8192,  # a full context takes 256 of these 300 pages
            **more,
        )
        adapters = {name: files / name for name in ("a", "head", "nan", "big")}
        self.frontend = Frontend(settings, adapters, ["tiny", "org/tiny:v1"])
        self.background = BackgroundWithDeadline(self.frontend)
        self._open(ServerOptions(port=0))
        self.health_while_starting = self.fetch("/health")
        self.background.run(self.frontend.start())

    def _open(self, options):
        self._stack = AsyncExitStack()
        listener = listening(self.frontend, options)
        self.url, self.app = self.background.run(self._stack.enter_async_context(listener))
        self.client = openai_client(self.url)

    def _shut(self):
        self.client.close()
        self.background.run(self._stack.aclose())

    def close(self):
        self._shut()
        self.background.close()

    @contextmanager
    def listen(self, **options):
        """Another server with these `ServerOptions`, on the same engine and adapters."""
        other = copy.copy(self)
        other._open(ServerOptions(port=0, **options))
        try:
            yield other
        finally:
            other._shut()

    @contextmanager
    def with_styles(self, styles, scratch):
        """Load a copy of the adapter "a" for each name, with its template and special tokens."""
        for name, (template, tokens) in styles.items():
            folder = shutil.copytree(self.files / "a", scratch / name)
            tokenizer = AutoTokenizer.from_pretrained(self.files / "base", chat_template=template)
            tokenizer.add_tokens(tokens, special_tokens=True)
            tokenizer.save_pretrained(folder)
            self.background.run(self.frontend.load(name, folder))
        yield
        for name in styles:
            self.background.run(self.frontend.unload(name))

    def fetch(self, path, body=None, headers=()):
        return fetch(self.url + path, body, headers)

    def complete(self, **fields):
        """The reply to a greedy completion, which must succeed."""
        body = {"prompt": "in the night", "temperature": 0, "return_token_ids": True} | fields
        status, reply = self.fetch("/v1/completions", body)
        assert status == 200, reply
        return reply

    def tokens(self, **fields):
        return self.complete(**fields)["choices"][0]["token_ids"]

    def stats(self):
        return self.background.run(self.frontend.engine.stats())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    files = tmp_path_factory.mktemp("server")
    base = save_tokenizer(save_model(files / "base", max_position_embeddings=4096))
    generation = {"eos_token_id": [298, 299], "top_k": 1, "temperature": None}
    (base / "generation_config.json").write_text(json.dumps(generation))
    save_adapter(files / "a", base, seed=1)
    save_adapter(files / "head", base, seed=2, target_modules=[*PROJECTIONS, "lm_head"])
    save_adapter(files / "big", base, seed=3, r=64)
    weights = save_adapter(files / "nan", base, seed=4) / "adapter_model.safetensors"
    save_file({key: tensor * 1e30 for key, tensor in load_file(weights).items()}, weights)
    server = TinyServer(files)
    yield server
    server.close()


@pytest.fixture(scope="module")
def short(tiny):
    """A server with its own adapters, on which every answer is short."""
    server = TinyServer(tiny.files, max_model_len=40)
    yield server
    server.close()


@pytest.fixture
def says(tiny, monkeypatch):
    """Puts words in the model's mouth: one with random weights never calls a tool by choice."""

    def script(model, text):
        tokenizer = tiny.background.run(tiny.frontend.tokenizer_info(model)).tokenizer
        space, *_ = tokenizer.encode("|", False, 9)
        found = tokenizer.describe(text, False)
        # This tokenizer puts a space before each stretch of plain text.
        tokens = [
            i
            for i, (at, _) in zip(found.ids, found.spans, strict=True)
            if i != space or text[at] == " "
        ]

        def submit(requests, receive):
            def emit(request, at):
                if request.id in running:
                    last = at == len(tokens)
                    receive(Output(request.id, 2 if last else tokens[at], "stop" if last else None))
                    tiny.background._loop.call_soon(emit, request, at + 1)

            for request in requests:
                running.add(request.id)
                tiny.background._loop.call_soon(emit, request, 0)

        running = set()
        monkeypatch.setattr(tiny.frontend.engine, "submit", submit)
        monkeypatch.setattr(tiny.frontend.engine, "cancel", running.discard)

    return script
