"""The rivals' launch lines, with only the launcher changed."""

# ruff: noqa: C408
import json
import logging
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from msgspec.structs import asdict
from typer.testing import CliRunner

from manylora.cli import make_app
from manylora.cli.rivals.launch_line import LaunchLine
from manylora.cli.rivals.missing_flags import missing_flags
from manylora.cli.rivals.table import TABLE
from manylora.spec.options import Quotas, ServerOptions, TextOptions
from manylora.spec.settings import Settings
from tests.support.deadlines import run_async
from tests.support.launcher import fetch, serving

DEFAULTS = {"adapters": {}, "pinned": set(), "lora_dirs": [], "names": ["org/m"]}
for each in (Settings(model="org/m"), ServerOptions(), Quotas(), TextOptions()):
    DEFAULTS |= asdict(each)


@pytest.fixture
def launch(monkeypatch, tmp_path, caplog):
    """Runs a line up to where the server would start, and says what is not at its default."""
    chosen = {}

    def frontend(settings, adapters, names, lora_dirs, state_dir, quotas, text, pinned, **_):
        chosen.update(asdict(settings) | asdict(quotas) | asdict(text))
        chosen.update(adapters=adapters, names=names, pinned=pinned)
        chosen.update(lora_dirs=list(map(str, lora_dirs)))

    async def serve(_, options):
        chosen.update(asdict(options))

    def launch(line, **env):
        chosen.clear()
        caplog.clear()
        with caplog.at_level(logging.INFO, "manylora"):
            result = CliRunner().invoke(make_app(), ["serve", *shlex.split(line)], env=env)
            level = logging.getLogger("manylora").level
        assert result.exit_code == (0 if chosen else 2), result.output or result.exception
        changed = {key: value for key, value in chosen.items() if value != DEFAULTS[key]}
        return SimpleNamespace(changed=changed, error=result.output, log=caplog.text, level=level)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("manylora.frontend.frontend.Frontend", frontend)
    monkeypatch.setattr("manylora.server.app.serve", serve)
    command = sys.modules["manylora.cli.serve"]
    monkeypatch.setattr(command, "run", lambda work, **_: run_async(work))
    return launch


# Each rival's first lines have the flags of its documentation.
LINES = {
    "org/m --model-impl transformers": dict(model_impl="transformers"),
    "org/m --model-impl vllm": {},
    # vLLM
    "org/m --enable-lora --lora-modules sql-lora=org/sql": {"adapters": {"sql-lora": "org/sql"}},
    """org/m --enable-lora --lora-modules
       '{"name": "sql=1", "path": "org/sql", "base_model_name": "org/m"}' b=/x=y""": {
        "adapters": {"sql=1": "org/sql", "b": "/x=y"}
    },
    "org/m --max-model-len 2048 --enable-lora --max-lora-rank 64": {"max_model_len": 2048},
    """--model org/m --max_model_len=32K -tp 2 --gpu_memory_utilization .8 --dtype half
       --no-enable-prefix-caching --enforce-eager --kv-cache-memory-bytes 2G --seed -3""": {
        **dict(max_model_len=32768, tp=2, memory_fraction=0.8, dtype="float16", seed=-3),
        **dict(prefix_caching=False, graphs=False, pool_size=2**31),
    },
    "org/m --max-model-len 25.6k --max-num-batched-tokens 8k --no-enforce-eager": dict(
        max_model_len=25600, max_num_batched_tokens=8000
    ),
    "org/m --max-model-len -1 --pipeline-parallel-size 1 --no-enable-expert-parallel": {},
    "org/m -tp 2 --enable-expert-parallel": dict(tp=2, enable_expert_parallel=True),
    "org/m --ep-size 4 --tp-size 4 --dp-size 2 --enable-dp-attention": dict(
        tp=4, dp=2, enable_expert_parallel=True, enable_dp_attention=True
    ),
    "org/m --enable-tower-connector-lora --allowed-media-domains a b --max-image-size 1MiB": dict(
        image_hosts=("a", "b"), max_image_size=2**20
    ),
    "org/m --served-model-name x y --api-key k1 k2 --scheduling-policy priority": dict(
        names=["x", "y"], api_keys=("k1", "k2"), priority="low_first"
    ),
    """org/m --enable-auto-tool-choice --tool-call-parser llama3_json --generation-config vllm
       --reasoning-parser deepseek_r1 --override-generation-config '{"max_new_tokens": 9}'
       --default-chat-template-kwargs '{"enable_thinking": false}' --uvicorn-log-level warning
       --return-tokens-as-token-ids --enable-force-include-usage --max-logprobs 5""": {
        **dict(tool_format="llama3", reasoning="think", model_sampling=False, max_logprobs=5),
        **dict(default_sampling={"max_tokens": 9}, log_requests=False, tokens_as_ids=True),
        **dict(chat_template_kwargs={"enable_thinking": False}, always_usage=True),
    },
    "org/m -q awq_marlin --kv-cache-dtype fp8_e4m3": dict(quantization="awq", kv_cache_dtype="fp8"),
    "--revision v2 org/m": {"model": "org/m@v2"},
    """--enable-reasoning --swap-space 16 org/m --disable-log-requests --tokenizer-mode auto -O3
       --distributed-executor-backend mp --nnodes 1 -tp 2 -ep --no-enable-sleep-mode
       --cudagraph-capture-sizes 1 2 4 -cc.mode=0 --shutdown-timeout 5""": dict(
        log_requests=False, tp=2, enable_expert_parallel=True, drain_seconds=5
    ),
    """org/m --limit-mm-per-prompt '{"image":2,"video":0}'""": dict(max_images=2, max_frames=0),
    "org/m --limit-mm-per-prompt image=4,video=1": dict(max_images=5),
    """org/m --limit-mm-per-prompt.video.count 3 --limit_mm_per_prompt.image=1
       --default-chat-template-kwargs.enable_thinking false --speculative-config.method mtp
       --default-chat-template-kwargs.mood calm""": dict(
        max_images=4, chat_template_kwargs={"enable_thinking": False, "mood": "calm"}
    ),
    "org/m --tool-call-parser qwen3_xml": dict(tool_format="qwen3_coder"),
    "org/m --tool-call-parser granite4": dict(tool_format="hermes"),
    "org/m --reasoning-parser olmo3": dict(reasoning="think"),
    "org/m --tool-call-parser glm47": dict(tool_format="glm"),
    "org/m --tool-call-parser openai --reasoning-parser openai_gptoss": dict(
        tool_format="harmony", reasoning="harmony"
    ),
    "org/m --tool-call-parser gemma4 --reasoning-parser gemma4": dict(
        tool_format="gemma4", reasoning="gemma4"
    ),
    "org/m --language-model-only --reasoning-parser glm45": dict(max_images=0, reasoning="think"),
    # SGLang
    "org/m --attn-dp-size 2 --ep 4 --tp 4 --enable-p2p-check --dist-init-addr a:1": dict(
        tp=4, dp=2, enable_expert_parallel=True, enable_dp_attention=True
    ),
    """--model-path org/m --enable-lora --lora-paths lora0=org/a lora1=org/b
       --max-loras-per-batch 2 --log-level warning""": dict(
        adapters={"lora0": "org/a", "lora1": "org/b"}, port=30000
    ),
    """--model-path org/m --enable-lora --cuda-graph-max-bs 8 --max-loras-per-batch 3
       --max-lora-rank 256 --lora-target-modules all --lora-paths
       '{"lora_name":"lora0","lora_path":"org/a","pinned":true}' org/b lora2=org/c""": dict(
        adapters={"lora0": "org/a", "org/b": "org/b", "lora2": "org/c"},
        pinned={"lora0"},
        port=30000,
    ),
    """--lora-paths a=x b=y --enable-lora-overlap-loading --max-loaded-loras 4
       --lora-backend csgmv --model-path org/m --port 1""": dict(
        adapters={"a": "x", "b": "y"}, port=1
    ),
    """org/m --tp 2 --dp-size 3 --mem-frac 0.7 --context 999 --max-total-tokens 5000
       --chunked-prefill-size 512 --max-prefill-tokens 4096 --disable-radix-cache
       --disable-cuda-graph --max-running-requests 7 --max-queued-requests 8""": {
        **dict(tp=2, dp=3, memory_fraction=0.7, max_model_len=999, pool_tokens=5000),
        **dict(max_num_batched_tokens=512, prefix_caching=False, graphs=False),
        **dict(max_num_seqs=7, max_queued=8),
    },
    "org/m --enable-priority-scheduling --allow-auto-truncate --incremental-streaming-output": dict(
        priority="high_first", truncate_prompts=True, incremental_streaming=True
    ),
    "org/m --schedule-low-priority-values-first --enable-priority-scheduling": dict(
        priority="low_first"
    ),
    "org/m --schedule-low-priority-values-first --chunked-prefill-size -1": {},
    # LoRAX
    "--model-id org/m --quantize bitsandbytes-nf4": dict(quantization="bitsandbytes", port=3000),
    "--model-id org/m": {"port": 3000},
    """--model-id org/m --adapter-id org/a --preloaded-adapter-ids org/a s3://b/run=1 --compile
       --max-input-length=40 --max-total-tokens=50 --max-batch-total-tokens 600 -p 80
       --hostname=::1 --prefix-caching false --num-shard 2 --max-concurrent-requests 9""": {
        "adapters": {"org/a": "org/a", "s3://b/run=1": "s3://b/run=1"},
        **dict(default_adapter="org/a", max_prompt_len=40, max_model_len=50, pool_tokens=600),
        **dict(port=80, host="::1", prefix_caching=False, tp=2, max_num_seqs=9, max_queued=9),
    },
    "--model-id org/m --max-best-of 2 --max-stop-sequences 4 --sharded false --source hub": dict(
        max_n=2, max_stops=4, port=3000
    ),
    "--model-id org/m --cors-allow-origin http://a http://b --otlp-endpoint http://c:4317": dict(
        allowed_origins=("http://a", "http://b"), otlp_traces_endpoint="http://c:4317", port=3000
    ),
    # Ours
    """org/m --allowed-origins '["http://a", "http://b"]' --allowed-origins http://c
       --root-path llm/v2/""": dict(
        allowed_origins=("http://a", "http://b", "http://c"), root_path="/llm/v2"
    ),
    "--served-model-name x --api-key -k --lora a=b org/m": dict(
        names=["x"], api_keys=("-k",), adapters={"a": "b"}
    ),
    "org/m --lora-root a --lora-root b --max-body-size 1MiB --max-compile-seconds .5": dict(
        lora_roots=("a", "b"), max_body_size=2**20, max_compile_seconds=0.5
    ),
    "org/m --host a --hostname b --tp-size 4 --host c --tp 2": dict(host="c", tp=2),
}


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_a_line_sets_what_it_says_and_nothing_else(launch, line):
    result = launch(line)
    assert (result.changed, result.error) == (LINES[line], "")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("org/m --warp-speed 4", "--warp-speed: there is no such flag"),
        ("org/m --disable-log-request-s", "Did you mean --disable-log-requests?"),
        ("org/m --swap-spcae 4", "Did you mean --swap-space?"),
        ("org/m --nnodes 2", "--nnodes: it is a flag of SGLang and vLLM that manylora lacks"),
        ("org/m --tokenizer-mode mistral", "lacks, except as auto or hf"),
        ("org/m --uds s", "put a proxy in front"),
        ("org/m --ssl-keyfile k", "needs --ssl-certfile"),
        ("org/m --ssl-keyfile-password p", "needs --ssl-certfile"),
        ("org/m --ssl-certfile c --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("org/m --allowed-origins https://a.example/", "write it like"),
        ("org/m --allowed-origins [https://a.example]", "not a JSON list"),
        ("org/m --root-path /a/../b", "write it like"),
        ("org/m --hf-overrides.rope_theta 5", "--hf-overrides: it is a flag of vLLM"),
        ("--model-id org/m --merge-adapter-weights", "a flag of LoRAX"),
        ("org/m --limit-mm-per-prompt images=1", "'images' is not"),
        ("org/m --limit-mm-per-prompt.image", "needs a value"),
        ("org/m --enforce-eager.a 1", "has no keys"),
        ("org/m --tp 4 --dp 2 --attn-dp-size 2", "cannot be combined"),
        ("org/m --max-lora-rnak 4", "Did you mean --max-lora-rank?"),
        ("org/m --max-lora 4", "it could be --max-lora-chunk-size or --max-lora-rank"),
        ("org/m --no-max-loras", "no such flag"),
        ("org/m --max-loras", "--max-loras: it needs a value"),
        ("org/m --max-loras 1 2", "--max-loras: it has a value too many"),
        ("org/m --model-path org/n", "named twice"),
        ("--enable-lora", "MODEL"),
        ("org/m --pp-size 2", "--pp-size: pipeline parallelism"),
        ("org/m --ep-size 2 --tp 4", "--ep-size: it must be 1, or equal to --tp"),
        ("org/m --runner pooling --convert classify", "--convert: it is a flag of vLLM"),
        ("org/m --default-mm-loras {}", "names its own adapter"),
        ("org/m --quantize eetq", "--quantize: 'eetq' is not"),
        ("org/m --kv-cache-dtype fp8_e5m2", "'fp8_e5m2' is not"),
        ("org/m --torchrun", "no such flag"),
        ("org/m --model-impl terratorch", "'terratorch' is not supported"),
        ("org/m --load-format gguf", "'gguf' is not supported"),
        ("org/m --tool-call-parser pythonic", "--tool-call-parser: 'pythonic'"),
        ("org/m --max-model-len 3x", "not a count"),
        ("org/m --lora-paths {lora_name:a}", "single quotes"),
        ("""org/m --lora-paths '{"lora_name": "a"}'""", "missing required field `path`"),
        ("""org/m --lora-modules '{"name": "a", "path": "b", "pined": true}'""", "`pined`"),
        ("""org/m --override-generation-config '{"top_p": 7}'""", "top_p must be"),
        ("""org/m --override-generation-config '{"heat": 7}'""", "'heat' is not"),
        ("org/m --chat-template chatml", "neither a Jinja template nor"),
        ("org/m --chat-template chat_template.json", "is JSON"),
        ("org/m --api-key ''", "key is empty"),
        ("org/m --max-n 0", "--max-n"),
        ("org/m --config absent.yaml", "absent.yaml: No such file"),
    ],
)
def test_what_cannot_be_honoured_stops_the_launch(launch, line, cause):
    assert cause in launch(line).error


def test_the_log_says_what_had_no_effect_and_what_differs(launch):
    assert launch("org/m --tp 1 --port 1 --api-key k --dtype auto").log == ""
    vllm = launch("org/m --max-loras 4 --lora-target-modules a b --speculative-config {}").log
    assert vllm.count("has no effect") == 3 and vllm.count("WARNING") == 2
    assert "Unlike vLLM, the server listens on 127.0.0.1" in vllm and "SGLang" not in vllm
    assert "127.0.0.1" not in launch("org/m --max-loras 4 --host ::1").log
    quiet = launch("org/m --lora-paths a=b --log-level WARNING")
    assert "Unlike SGLang, the port is 8000" in quiet.log and quiet.level == logging.WARNING
    assert "--fetch-adapters" in launch("--model-id org/m").log
    assert "--fetch-adapters" not in launch("--model-id org/m --fetch-adapters").log


@pytest.mark.parametrize("flag", ["--disable-prefix-caching", "--disable-chunked-prefill"])
def test_a_flag_is_never_answered_with_its_opposite(launch, flag):
    error = launch(f"org/m {flag}").error
    assert "no such flag" in error and "mean --enable" not in error


def test_each_flag_that_we_lack_is_logged_or_refused_with_its_reason():
    command = typer.main.get_command(make_app()).commands["serve"]
    text = (Path(sys.modules["manylora.cli.rivals"].__path__[0]) / "missing_flags.toml").read_text()
    entries = {
        (entry, group["action"], group["reason"])
        for group in tomllib.loads(text)["group"]
        for rival in ("SGLang", "vLLM", "LoRAX")
        for entry in group.get(rival, "").split()
    }
    rules = missing_flags()
    assert len(rules) == len(entries) > 700  # so no flag is in two groups
    translated = {name for rule in TABLE for name in rule.names()}
    assert rules.keys().isdisjoint(translated | {option.opts[0] for option in command.params})
    for entry, action, reason in entries:
        name = entry.partition("=")[0]
        flag, line = name if name[0] == "-" else f"--{name}", LaunchLine(set())
        if action == "refuse":
            with pytest.raises(typer.BadParameter) as refusal:
                rules[flag].effect(line, flag, "other")
            assert "manylora lacks" in refusal.value.message and reason in refusal.value.message
        else:
            rules[flag].effect(line, flag, "other")
            logged = {"warn": line.warnings, "ignore": line.notes}[action]
            assert logged == [f"{flag} has no effect: {reason}"] and not line.flags


def test_experts_over_replicas_get_advice_that_works(launch):
    assert "add --enable-dp-attention" in launch("org/m -dp 8 -ep").log
    advised = launch("org/m -dp 8 -ep --enable-dp-attention --tp 8")
    assert advised.changed["tp"] == 8 and "WARNING" not in advised.log


def test_variables(launch, monkeypatch):
    theirs = {"VLLM_API_KEY": "v w", "SGLANG_ADMIN_API_KEY": "s"}
    assert launch("org/m", **theirs).changed == dict(api_keys=("v w",), admin_api_key="s")
    ours = theirs | {"MANYLORA_API_KEY": "m", "MANYLORA_ADMIN_API_KEY": "a"}
    assert launch("org/m", **ours).changed == dict(api_keys=("m",), admin_api_key="a")
    assert launch("org/m --api-key f", **ours).changed["api_keys"] == ("f",)
    assert "key is empty" in launch("org/m", MANYLORA_API_KEY="").error
    resolver = {"VLLM_LORA_RESOLVER_CACHE_DIR": "dir"}
    assert launch("org/m", VLLM_ALLOW_RUNTIME_LORA_UPDATING="0", **resolver).changed == {}
    result = launch("org/m", VLLM_ALLOW_RUNTIME_LORA_UPDATING="True", **resolver)
    assert result.changed == dict(open_admin=True, lora_dirs=["dir"])
    monkeypatch.setenv("HF_HUB_CACHE", "before")
    launch("org/m --download-dir there")
    assert os.environ["HF_HUB_CACHE"] == "there"


CONFIG = """\
# A comment, and a blank line.

model: org/m
served_model_name: [1.10, café]
api-key: 0123
tp-size: 2
port: 1
max-model-len: 32K
enable-prefix-caching: false
enforce-eager: True
quantization: null
lora-modules:
  - a=b
  - {name: c, path: d}
default-chat-template-kwargs:
  enable_thinking: false
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_line(launch, encoding):
    Path("c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    expected = dict(names=["1.10", "café"], api_keys=("0123",), tp=2, port=1, max_model_len=32768)
    expected |= dict(prefix_caching=False, graphs=False, adapters={"a": "b", "c": "d"})
    expected |= dict(chat_template_kwargs={"enable_thinking": False})
    assert launch("--config c.yaml").changed == expected
    line = "org/n --tp 4 --config=c.yaml --api-key k --lora-modules e=f"
    wins = dict(model="org/n", tp=4, api_keys=("k",), adapters={"e": "f"})
    assert launch(line).changed == expected | wins


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- port", "lines like"),
        ("port: [1", "line 1"),
        ("port: 1\nport: 2", "line 2 sets --port again"),
        ("port: [1, 2]", "--port: it takes one value"),
        ("warp-speed: 4", "c.yaml: --warp-speed: there is no such flag"),
        ("enforce-eager: maybe", "true or false"),
        ("config: c.yaml", "cannot name another"),
        ("compilation-config: &a {b: *a}", "Circular"),
        ("compilation-config: {a: !!python/name:os.getcwd ''}", "constructor"),
    ],
)
def test_a_wrong_config_file(launch, text, cause):
    Path("c.yaml").write_text(text)
    assert cause in launch("org/m --config c.yaml").error


def test_a_chat_template_is_a_file_or_itself(launch):
    Path("t.jinja").write_text("{{ a }}\n{{ b }}", "utf-8-sig", newline="\r\n")
    assert launch("org/m --chat-template t.jinja").changed == {"chat_template": "{{ a }}\n{{ b }}"}
    assert launch("org/m --chat-template '{{ a }}'").changed == {"chat_template": "{{ a }}"}


def test_each_flag_has_one_row_and_is_in_the_docs_but_not_in_the_help():
    names = [name for row in TABLE for name in row.names()]
    assert len(names) == len(set(names))
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    assert set(names) - set(re.findall(r"`(-[\w*-]+)", page)) == set()
    shown = CliRunner().invoke(make_app(), ["serve", "--help"]).output
    assert "--tp" in shown and not re.search("--tp-size|--enable-lora", shown)


def started(line):
    return serving(*shlex.split(line), "--pool-size", "8MiB")


@pytest.mark.slow
def test_vllm(files):
    with started(f"{files}/base --enable-lora --lora-modules sql-lora={files}/a") as server:
        body = {"model": "sql-lora", "prompt": "a", "max_tokens": 7, "temperature": 0}
        status, reply = fetch(f"{server.url}/v1/completions", body)
        assert status == 200 and reply["adapter_digest"]
        assert "--enable-lora has no effect" in "".join(server.log)


def test_sglang(files):
    item = json.dumps({"lora_name": "lora0", "lora_path": f"{files}/a", "pinned": True})
    flags = "--enable-lora --cuda-graph-max-bs 8 --max-loras-per-batch 3 --lora-target-modules all"
    with started(f"--model-path {files}/base {flags} --lora-paths '{item}'") as server:
        [card] = fetch(f"{server.url}/v1/adapters")[1]["data"]
        assert (card["id"], card["pinned"]) == ("lora0", True)
        sampling = {"max_new_tokens": 8, "temperature": 0}
        body = {"text": ["a", "a"], "sampling_params": sampling, "lora_path": ["lora0", None]}
        status, (adapted, base) = fetch(f"{server.url}/generate", body)
        assert status == 200 and adapted["output_ids"] != base["output_ids"]


@pytest.mark.slow
def test_lorax(files):
    with started(f"--model-id {files}/base --adapter-id {files}/a --hostname 127.0.0.1") as server:
        body = {"inputs": "a", "parameters": {"max_new_tokens": 8}}
        status, reply = fetch(f"{server.url}/generate", body)
        body = {"prompt": "a", "max_tokens": 8, "temperature": 0}
        adapted, base = (
            fetch(f"{server.url}/v1/completions", body | {"model": name})[1]["choices"][0]["text"]
            for name in (f"{files}/a", "")
        )
        assert status == 200 and reply["generated_text"] == adapted != base
