"""Other people's clients against a real server. `make test-clients` installs them and runs this.

The file's name keeps it out of the other test runs.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.checks import TOLERANCE
from tests.support.deadlines import TIMEOUT
from tests.support.launcher import serving
from tests.support.text import save_tokenizer
from tests.support.tiny import PROJECTIONS, Oracle, save_adapter, save_model

CLIENTS = Path(__file__).parents[2] / ".venv" / "clients"
QUESTIONS = [
    {"text": "the cat sat on", "choices": ["the mat", "a hat", "é"], "label": 0},
    {"text": "in the night " * 20 + "a", "choices": ["star", "moon is up"], "label": 1},
]
TASK = """
task: pick
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc}]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = tmp_path_factory.mktemp("clients")
    base = save_tokenizer(save_model(files / "base", max_position_embeddings=2048))
    save_adapter(files / "a1", base, seed=1, target_modules=[*PROJECTIONS, "lm_head"])
    save_adapter(files / "a2", base, seed=2)
    return files


@pytest.fixture(scope="module")
def url(files):
    adapters = [f"--lora={name}={files / name}" for name in ("a1", "a2")]
    with serving(files / "base", *adapters) as server:
        yield server.url


def run(client, program, *arguments, folder):
    """Offline and without the user's settings, so that it talks to our server alone."""
    switches = "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"
    env = dict.fromkeys((*switches, "OMP_NUM_THREADS"), "1")
    env |= {"HOME": str(folder), "PATH": os.defpath, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [CLIENTS / client / "bin" / program, *arguments]
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=TIMEOUT)


def test_lorax_client(url, tmp_path):
    run("lorax-client", "python", Path(__file__).with_name("use_lorax.py"), url, folder=tmp_path)


def test_lm_eval_gets_pefts_log_likelihoods(url, files, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "pick.yaml").write_text(TASK)
    base = files / "base"
    model = f"model=a1,base_url={url}/v1/completions,tokenizer={base},tokenizer_backend=huggingface"
    arguments = ["--model", "local-completions", "--model_args", model, "--tasks", "pick"]
    arguments += ["--include_path", ".", "--log_samples", "--output_path", "out"]
    run("lm-eval", "lm_eval", "run", *arguments, folder=tmp_path)

    [log] = tmp_path.glob("out/**/samples_*.jsonl")
    samples = [json.loads(line) for line in log.read_text().splitlines()]
    found = [float(score) for sample in samples for score, _ in sample["filtered_resps"]]
    tokenizer = AutoTokenizer.from_pretrained(base)

    def likelihoods(oracle):
        for question in QUESTIONS:
            texts = [question["text"], *(f"{question['text']} {x}" for x in question["choices"])]
            context, *wholes = tokenizer(texts, add_special_tokens=False).input_ids
            yield from (oracle.score(whole)[len(context) - 1 :].sum().item() for whole in wholes)

    assert found == pytest.approx([*likelihoods(Oracle(base, files / "a1"))], abs=TOLERANCE)
    assert found != pytest.approx([*likelihoods(Oracle(base))], abs=100 * TOLERANCE)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm(url, files, tmp_path, route):
    options = {
        "backend": f"kind=openai_http,target={url},model=a1,request_format={route}",
        "tokenizer": f"kind=huggingface_auto,model={files / 'base'}",
        "profile": "kind=concurrent,streams=4",
        "constraint": "kind=max_requests,count=20",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
    }
    arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
    run("guidellm", "guidellm", "run", *arguments, folder=tmp_path)

    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"]
    assert [each["output_tokens"] for each in requests["successful"]] == [16] * 20
    assert all(each["time_to_first_token_ms"] > 0 for each in requests["successful"])
