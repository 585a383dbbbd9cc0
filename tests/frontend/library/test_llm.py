"""`LLM` on a tiny model, against transformers and PEFT."""

import inspect
import logging
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import msgspec
import psutil
import pytest
import torch

import manylora
from manylora import LLM, AdapterNotFoundError, EngineError, ModelError, RequestError, Sampling
from manylora.frontend import progress
from manylora.frontend.structured.grammars import Grammars
from manylora.spec.options import TextOptions
from manylora.spec.settings import INTERNAL_SETTINGS, Settings
from tests.support.deadlines import TIMEOUT, run_async, wait_until
from tests.support.launcher import has_ended
from tests.support.text import save_tokenizer
from tests.support.tiny import Oracle, save_adapter, save_model

GREEDY = Sampling(temperature=0, max_tokens=8, ignore_eos=True)
ENDLESS = Sampling(max_tokens=None, ignore_eos=True)
SMALL = {"device": "cpu", "pool_size": "8MiB"}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("llm")
    save_tokenizer(save_model(root / "base", max_position_embeddings=8192))
    save_adapter(root / "a", root / "base", seed=1)
    save_adapter(root / "b", root / "base", seed=2)
    (root / "bare").mkdir()
    shutil.copy(root / "base/config.json", root / "bare")
    return root


@pytest.fixture(scope="module")
def llm(files):
    async def as_in_a_notebook():
        return LLM(files / "base", {"a": files / "a", "b": str(files / "b")}, **SMALL)

    with run_async(as_in_a_notebook()) as llm:
        yield llm


def stats(llm):
    return llm._background.run(llm._frontend.engine.stats())


def open_once_read(pipe):
    """Open a named pipe for writing. That fails at once for as long as nobody reads it."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        try:
            return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")
        except OSError:
            assert time.monotonic() < deadline, "nobody reads the pipe"
            time.sleep(0.01)


def test_it_is_not_ready_while_the_engine_loads_the_tokenizer(files, tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "tokenizer.json")

    async def slow_file(*_):
        return str(pipe)

    monkeypatch.setattr(Grammars, "file", slow_file)
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(LLM, files / "base", **SMALL)
        with open_once_read(pipe):  # by the engine
            early = wait([starting], 0.3).done
        starting.result(300).close()
    assert not early


def test_a_mixed_batch_matches_peft(llm, files):
    names = ["a", None, "b"]
    sampling = Sampling(temperature=0, max_tokens=8, logprobs=2, prompt_logprobs=0)
    results = llm.generate(["in the night"] * 3, sampling, adapter=names)
    assert [result.adapter for result in results] == names
    assert len({tuple(result.token_ids) for result in results}) == 3
    for name, result in zip(names, results, strict=True):
        tokens = result.prompt_token_ids + result.token_ids
        expected = Oracle(files / "base", name and files / name).score(tokens).tolist()
        positions = result.prompt_logprobs + result.logprobs
        assert [at.token_id for at in positions] == tokens[1:]
        assert [at.logprob for at in positions] == pytest.approx(expected, abs=1e-3)
        assert all(next(iter(at.top)) == at.token_id and len(at.top) == 2 for at in result.logprobs)


def test_one_prompt_or_many_in_every_form(llm):
    [one] = llm.generate("in the", GREEDY)
    ids = one.prompt_token_ids
    for same in (ids, [ids], tuple(ids), torch.tensor(ids), torch.tensor([ids]), ["in the"]):
        assert [result.token_ids for result in llm.generate(same, GREEDY)] == [one.token_ids]
    for scalars in (list(torch.tensor(ids)), list(torch.tensor(ids).numpy())):
        assert llm.generate(scalars, GREEDY)[0].token_ids == one.token_ids
    assert llm.generate([]) == llm.chat([]) == []
    assert [r.text for r in llm.chat([HELLO, HELLO], GREEDY)] == [
        llm.chat(HELLO, GREEDY)[0].text
    ] * 2


def test_each_prompt_has_its_n_results_in_a_row(llm):
    samplings = [Sampling(n=3, seed=1, max_tokens=8), GREEDY]
    results = llm.generate([[1, 5], [1, 6]], samplings)
    assert [result.prompt_token_ids for result in results] == [[1, 5]] * 3 + [[1, 6]]
    assert len({tuple(result.token_ids) for result in results[:3]}) == 3
    assert llm.generate([[1, 5], [1, 6]], samplings) == results


@pytest.mark.parametrize("prompt", ["in the", HELLO])
def test_a_stream_joins_to_the_result(llm, prompt):
    [result] = (llm.generate if isinstance(prompt, str) else llm.chat)(prompt, GREEDY, adapter="a")
    deltas = list(llm.stream(prompt, GREEDY, adapter="a"))
    assert "".join(delta.text for delta in deltas) == result.text
    assert [token for delta in deltas for token in delta.token_ids] == result.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]


def test_a_stream_has_its_logprobs_in_plain_lists(llm):
    deltas = list(llm.stream("a", Sampling(max_tokens=4, ignore_eos=True, logprobs=2)))
    assert {type(delta.logprobs) for delta in deltas} == {list}
    for delta in deltas:
        assert [at.token_id for at in delta.logprobs] == delta.token_ids


def test_leaving_a_stream_cancels_it(llm):
    before = stats(llm).steps
    for _ in llm.stream("a", ENDLESS):
        break
    wait_until(lambda: not stats(llm).running)
    assert stats(llm).steps - before < 8000


def test_ctrl_c_cancels_the_call_and_no_more(llm, monkeypatch):
    def interrupt(*_):
        if stats(llm).running:
            raise KeyboardInterrupt

    before = stats(llm).steps
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(progress.Progress, "update", interrupt)
        llm.generate(["a", "b"], ENDLESS)
    wait_until(lambda: not stats(llm).running)
    assert stats(llm).steps - before < 8000
    assert len(llm.generate("a", GREEDY)[0].token_ids) == 8


def test_many_threads_get_their_own_answers(llm):
    def ask(i):
        return llm.generate([1, 10 + i], GREEDY, adapter=[None, "a", "b"][i % 3])[0].token_ids

    with ThreadPoolExecutor(12) as threads:
        together = list(threads.map(ask, range(12), timeout=TIMEOUT))
        assert together == [ask(i) for i in range(12)]


def test_load_replace_and_unload_while_a_stream_keeps_its_version(llm, files):
    long = Sampling(temperature=0, max_tokens=200, ignore_eos=True)
    a, b = (result.token_ids for result in llm.generate(["x"] * 2, long, adapter=["a", "b"]))
    llm.load_adapter("live", files / "a")
    stream = llm.stream("x", long, adapter="live")
    tokens = next(stream).token_ids
    llm.load_adapter("live", files / "b")
    assert llm.generate("x", GREEDY, adapter="live")[0].token_ids == b[:8] != a[:8]
    llm.unload_adapter("live")
    assert tokens + [token for delta in stream for token in delta.token_ids] == a
    with pytest.raises(AdapterNotFoundError, match="live"):
        llm.generate("x", adapter="live")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(["a", [1, 300]]), "prompt 1: .*300"),
        (lambda llm: llm.generate(["a", "b"], adapter=["a"]), "1 entries, but there are 2"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "must be a Sampling"),
        (lambda llm: llm.generate(HELLO), "string or a list, not dict"),
        (lambda llm: llm.generate("a", cache_salt="\ud800"), "cache_salt"),
        (lambda llm: llm.chat("hello"), "a conversation is a list"),
        (lambda llm: llm.chat(["hello"]), "list of at least one message"),
        (lambda llm: llm.load_adapter(3, "folder"), "name must be a string, not int"),
        (lambda llm: llm.unload_adapter(3), "name must be a string, not int"),
        (lambda _: LLM("base", ["folder"]), "adapters is a dict"),
        (lambda _: LLM("base", {"a": None}), "folder or a hub id, not NoneType"),
    ],
)
def test_wrong_arguments(llm, call, cause):
    with pytest.raises(RequestError, match=cause):
        call(llm)


def test_long_work_logs_its_progress(llm, caplog, monkeypatch):
    monkeypatch.setattr("manylora.frontend.library.background._TICK_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "manylora"):
        llm.generate([[1], [1]], [GREEDY, Sampling(max_tokens=300, ignore_eos=True)])
    assert "Generating: 1 of 2" in caplog.messages


def test_dummy_weights_need_only_a_config_and_close_ends_open_calls(files):
    llm = LLM(files / "bare", {"a": files / "a"}, load_format="dummy", **SMALL)
    engine = psutil.Process(llm._frontend.engine.pid)
    [result] = llm.generate([1, 2, 3], GREEDY, adapter="a")
    assert (result.text, len(result.token_ids)) == ("", 8)
    with pytest.raises(RequestError, match="no tokenizer"):
        llm.generate("text")
    stream = llm.stream([1], ENDLESS)
    next(stream)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(llm.generate, [1], ENDLESS)
        wait_until(lambda: stats(llm).running == 2)
        llm.close()
        assert has_ended(engine)
        for use in (call.result, lambda: list(stream), lambda: llm.generate([1])):
            with pytest.raises(EngineError, match="closed"):
                use()
    llm.close()


SCRIPT = """
import sys, psutil
from manylora import LLM, RequestError, Sampling

def start():
    llm = LLM(sys.argv[1], load_format="dummy", device="cpu", pool_size=2**23)
    [engine] = psutil.Process().children()
    return llm, engine

llm, engine = start()
try:
    llm.generate([-1])
except RequestError:
    pass
del llm
assert not engine.is_running()
llm, engine = start()
stream = llm.stream([1], Sampling(max_tokens=None, ignore_eos=True))
next(stream)
print(engine.pid)
"""


def test_a_script_without_a_main_guard_leaves_nothing_behind(files, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", files / "bare"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr and "never awaited" not in done.stderr
    assert not psutil.pid_exists(int(done.stdout))


def test_a_failed_start_leaves_no_process(files):
    before = psutil.Process().children()
    with pytest.raises(AdapterNotFoundError, match='adapter "x"'):
        LLM(files / "base", {"x": files / "nothing"}, **SMALL)
    with pytest.raises(ModelError, match="is an adapter"):
        LLM(files / "a", lora_dir=None, **SMALL)
    assert psutil.Process().children() == before


def test_every_setting_is_a_keyword_that_reaches_the_frontend(monkeypatch, tmp_path):
    def frontend(settings, *_, text, **__):
        raise StopIteration(settings, text)

    monkeypatch.setattr("manylora.frontend.library.llm.Frontend", frontend)
    keywords = inspect.signature(LLM).parameters
    for field in msgspec.structs.fields(Settings)[1:]:
        assert field.name in INTERNAL_SETTINGS or keywords[field.name].default == field.default
    engine = {"memory_fraction": 0.5, "pool_tokens": 99, "seed": 7}
    engine |= {"prefix_caching": False, "graphs": False}
    text = {"tokenizer": "t", "tool_format": "hermes", "reasoning": "none"}
    text |= {"truncate_prompts": True, "image_hosts": ("a",)}
    (tmp_path / "t.jinja").write_text("{{ a }}")
    with pytest.raises(StopIteration) as reached:
        LLM("m", chat_template=tmp_path / "t.jinja", **engine, **text)
    expected = Settings(model="m", **engine), TextOptions(chat_template="{{ a }}", **text)
    assert reached.value.args == expected
    with pytest.raises(ModelError, match="tool_format"):
        LLM("m", tool_format="xml")


@pytest.mark.slow
def test_processed_logprobs_as_the_default(files):
    fields = {"max_tokens": 5, "logprobs": 0, "top_k": 1, "return_sampling_mask": True}
    both = [Sampling(**fields), Sampling(**fields, logprobs_mode="raw_logprobs")]
    with LLM(files / "base", logprobs_mode="processed_logprobs", **SMALL) as llm:
        processed, raw = llm.generate([[5, 6, 7]] * 2, both)
        deltas = list(llm.stream([5, 6, 7], both[0]))
    assert all(at.logprob == 0 for at in processed.logprobs)
    assert all(at.logprob < -0.1 for at in raw.logprobs)
    assert processed.sampling_mask == [[token] for token in processed.token_ids]
    assert [mask for delta in deltas for mask in delta.sampling_mask] == processed.sampling_mask


@pytest.mark.slow
def test_a_seed_repeats_a_session(files):
    def session():
        with LLM(files / "base", seed=7, **SMALL) as llm:
            return [llm.generate([1], Sampling(max_tokens=8))[0].token_ids for _ in range(2)]

    first, second = session()
    assert first != second and session() == [first, second]


def test_every_public_name_exists():
    assert all(getattr(manylora, name).__name__ == name for name in manylora.__all__)


def test_tools_reach_the_template_and_their_calls_are_read(files, tmp_path):
    template = "{% for t in tools or [] %}<tool_call>{{ t.function.name }}{% endfor %}:"
    template += "{% for m in messages %}{{ m.content }}{% endfor %}"
    base = save_tokenizer(shutil.copytree(files / "base", tmp_path / "base"), template)
    tools = [{"type": "function", "function": {"name": "look"}}]
    call = Sampling(choice=['<tool_call>{"name": "look", "arguments": {}}</tool_call>'], seed=0)
    with LLM(base, **SMALL) as llm:
        [plain], [result] = llm.chat(HELLO, call), llm.chat(HELLO, call, tools=tools)
        parts = [
            part for delta in llm.stream(HELLO, call, tools=tools) for part in delta.tool_calls
        ]
        with pytest.raises(RequestError, match="tools needs a conversation"):
            next(llm.stream("hello", tools=tools))
    assert len(result.prompt_token_ids) > len(plain.prompt_token_ids) and not plain.tool_calls
    assert result.tool_calls[0].name == parts[0].name == "look"
