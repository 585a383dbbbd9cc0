"""Adapters that are given at launch are read once, while the engine starts."""

import pytest

from manylora import LLM, Sampling
from manylora.frontend import base_model, read_ahead
from manylora.frontend.base_model import Base
from manylora.spec.errors import AdapterNotFoundError
from manylora.spec.settings import Settings
from tests.support.deadlines import run_async
from tests.support.tiny import Oracle, save_adapter, save_model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("read_ahead")
    save_model(root / "base")
    save_adapter(root / "dora", root / "base", seed=1, use_dora=True)
    save_adapter(root / "plain", root / "base", seed=2)
    return root


def read(files, *names):
    base = Base(Settings(model=str(files / "base"), device="cpu"))
    return run_async(read_ahead.read_ahead(base, {name: str(files / name) for name in names}))


def test_one_that_needs_the_bases_weights_waits_for_them(files):
    assert read(files, "dora")["dora"].adapter.gains


@pytest.mark.parametrize("limit", ["MAX_ADAPTERS", "MAX_BYTES"])
def test_those_beyond_the_limit_are_only_looked_for(files, monkeypatch, limit):
    monkeypatch.setattr(read_ahead, limit, 1)
    assert list(read(files, "plain", "dora")) == ["plain"]
    with pytest.raises(AdapterNotFoundError, match='adapter "absent"'):
        read(files, "plain", "absent")


@pytest.mark.slow
def test_each_is_read_once_and_can_be_read_again(files, monkeypatch):
    reads = []
    read_adapter = base_model.read_adapter

    def counted(source, *arguments):
        reads.append(source)
        return read_adapter(source, *arguments)

    monkeypatch.setattr(base_model, "read_adapter", counted)
    monkeypatch.setattr(read_ahead, "MAX_ADAPTERS", 1)
    monkeypatch.chdir(files)
    with LLM("base", {"a": "dora", "b": "plain"}, device="cpu", pool_size="8MiB") as llm:
        assert reads == [str(files / "dora"), str(files / "plain")]
        registry = llm._frontend.registry
        entry = registry.get("a")
        assert entry.source == "dora"
        assert llm._background.run(registry.fetch(entry.digest)).digest == entry.digest

        sampling = Sampling(max_tokens=1, temperature=0, logprobs=0)
        [result] = llm.generate([4, 5, 6], sampling, adapter="a")
        [token] = result.token_ids
        expected = Oracle(files / "base", files / "dora").distributions([4, 5, 6])[-1]
        assert token == expected.argmax()
