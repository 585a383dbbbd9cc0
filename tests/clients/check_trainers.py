"""RL trainers' own code against a real server. `make test-clients` installs them and runs this.

The file's name keeps it out of the other test runs. Whatever a client gets is compared with PEFT.
"""

import importlib.util
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset
from openai import AsyncOpenAI
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer

from manylora import AdapterError, ManyloraError
from manylora.trl import Rollouts
from tests.support.checks import TOLERANCE, prompt
from tests.support.deadlines import TIMEOUT, run_async
from tests.support.launcher import fetch, serving
from tests.support.text import save_tokenizer
from tests.support.tiny import PROJECTIONS, Oracle, save_adapter, save_model

#: What the trainers' own launch lines for vLLM have, and the one flag that prime-rl needs here.
FLAGS = [
    *("--enable-lora", "--max-lora-rank", "16", "--max-loras", "6", "--enable-scale-out"),
    *("--weight-transfer-config", '{"backend": "nccl"}', "--return-sampling-mask"),
    *("--logprobs-mode", "processed_logprobs", "--load-inplace"),
]
ASKED = prompt(12)
CHATS = [[{"role": "user", "content": text}] for text in ("the cat", "in the night", "a", "star")]
ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = tmp_path_factory.mktemp("trainers")
    base = save_tokenizer(save_model(files / "base", max_position_embeddings=256))
    for seed, name in enumerate(("v1", "v2"), 1):
        save_adapter(files / name, base, seed=seed)
    return files


@pytest.fixture(scope="module")
def url(files):
    with serving(files / "base", *FLAGS, "--pool-size", "16MiB") as server:
        yield server.url


def sampled_distribution(oracle, tokens, count, temperature, top_k=0):
    """The logprobs of the last `count` tokens after temperature and top-k, and the ids kept."""
    rows = oracle.distributions(tokens)[-count - 1 : -1] / temperature
    kept = rows.topk(top_k or rows.shape[1])
    logprobs = rows[range(count), tokens[-count:]] - kept.values.logsumexp(1)
    return logprobs.tolist(), kept.indices.sort().values.tolist()


def assert_sampled_from(files, adapter, tokens, logprobs, temperature, top_k=0):
    """These logprobs are the adapter's, and not the base model's. Returns the ids kept."""
    arguments = (tokens, len(logprobs), temperature, top_k)
    expected, kept = sampled_distribution(Oracle(files / "base", adapter), *arguments)
    plain, _ = sampled_distribution(Oracle(files / "base"), *arguments)
    assert logprobs == pytest.approx(expected, abs=TOLERANCE)
    assert logprobs != pytest.approx(plain, abs=20 * TOLERANCE)
    return kept


def import_alone(monkeypatch, module, without):
    """Import a client without running the `__init__` of these packages, which import a trainer."""
    for package in without:
        empty = importlib.util.module_from_spec(importlib.util.find_spec(package))
        monkeypatch.setitem(sys.modules, package, empty)
    return importlib.import_module(module)


def sum_of_ids(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.mark.parametrize("top_k", [0, 5])
def test_trls_async_grpo_trainer_syncs_and_samples(url, files, tmp_path, monkeypatch, top_k):
    """All but its training step, whose attention kernel needs a GPU."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "none")  # for its MFU metric
    sampling = {"temperature": 0.7, "top_k": top_k, "max_completion_length": 6}
    config = AsyncGRPOConfig(
        str(tmp_path),
        vllm_server_base_url=url,
        num_generations=2,
        max_concurrent_rollouts=2,
        max_staleness=1,
        max_steps=1,
        **sampling,
        **ON_CPU,
    )
    trainer = AsyncGRPOTrainer(
        str(files / "base"),
        reward_funcs=sum_of_ids,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": CHATS}),
        peft_config=LoraConfig(r=4, target_modules=PROJECTIONS),
    )
    assert trainer.vllm_client.get_dtype() == "torch.float32"
    assert trainer.vllm_client.get_max_model_len() == 256

    def step_and_sync():
        for name, parameter in trainer.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        trainer._sync_weight()
        trainer.model.save_pretrained(tmp_path / f"step{trainer.model_version}")

    def check_a_sample():
        """Of the newest version. A group that began before a sync may span it, and is left out."""
        while (sample := worker.rollout_buffer.get(timeout=TIMEOUT)) is not None:
            if getattr(sample, "model_version", None) == trainer.model_version:
                break
        is_answer = sample.completion_mask.astype(bool)
        folder = tmp_path / f"step{sample.model_version}"
        tokens, logprobs = sample.input_ids.tolist(), sample.old_log_probs[is_answer].tolist()
        kept = assert_sampled_from(files, folder, tokens, logprobs, 0.7, top_k)
        assert sample.sampling_mask.tolist() == (np.ravel(kept).tolist() if top_k else [])

    worker = trainer.rollout_worker
    step_and_sync()
    worker.start()
    try:
        for _ in range(2):  # these syncs pause the server under the worker's requests
            check_a_sample()
            step_and_sync()
        check_a_sample()
        worker.check_health(TIMEOUT)
    finally:
        worker.stop()
    names = {model["id"] for model in fetch(f"{url}/v1/models")[1]["data"]}
    served = [f"{trainer._lora_name}-v{version}" in names for version in (1, 2, 3)]
    assert served == [False, True, True]
    with pytest.raises(Exception, match="/v1/load_lora_adapter"):
        trainer.vllm_client.init_weight_transfer_engine({})


def grpo_trainer(files, folder, rollout_func, prompts, **peft):
    config = GRPOConfig(
        str(folder),
        max_steps=3,
        learning_rate=0.05,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=6,
        temperature=0.7,
        save_strategy="no",
        **ON_CPU,
    )
    dataset = Dataset.from_dict({"prompt": prompts})
    return GRPOTrainer(
        str(files / "base"), sum_of_ids, config, dataset, rollout_func=rollout_func, **peft
    )


@pytest.mark.parametrize("prompts", [CHATS, ["the cat", "a star"]], ids=["chats", "texts"])
def test_trls_grpo_trainer_samples_from_each_steps_weights(url, files, tmp_path, prompts):
    rollouts, seen = Rollouts(url, "team/grpo"), []

    def record(prompts, trainer):
        trainer.model.save_pretrained(tmp_path / f"step{len(seen)}")
        seen.append(rollouts(prompts, trainer))
        assert seen[-1]["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
        return seen[-1]

    lora = LoraConfig(r=4, target_modules=PROJECTIONS)
    trainer = grpo_trainer(files, tmp_path, record, prompts, peft_config=lora)
    trainer.train()
    assert len(seen) == 3
    for step in (1, 2):  # at step 0 the adapter has no effect yet
        asked, answer, logprobs = (values[0] for values in seen[step].values())
        assert_sampled_from(files, tmp_path / f"step{step}", asked + answer, logprobs, 0.7)

    rollouts(prompts, trainer)
    other = {"lora_name": "team/grpo", "lora_path": str(files / "v1")}
    assert fetch(f"{url}/v1/load_lora_adapter", other)[0] == 200
    with pytest.raises(AdapterError, match="its own name"):
        rollouts(prompts, trainer)


def test_rollouts_say_what_is_wrong(url, files, tmp_path):
    with pytest.raises(AdapterError, match="peft_config"):
        Rollouts(url, "x")(["a"], grpo_trainer(files, tmp_path, None, ["a"]))
    lora = LoraConfig(r=4, target_modules=PROJECTIONS)
    with pytest.raises(ManyloraError, match="holds no comma"):
        Rollouts(url, "a,b")(["a"], grpo_trainer(files, tmp_path, None, ["a"], peft_config=lora))


def test_skyrls_client(url, files, monkeypatch):
    remote = import_alone(
        monkeypatch,
        "skyrl.backends.skyrl_train.inference_servers.remote_inference_client",
        without=("skyrl.backends", "skyrl.train.utils"),
    )
    client = remote.RemoteInferenceClient(
        url, [url], 1, model_name=str(files / "base"), uses_lora_weight_sync=True
    )
    params = {"min_tokens": 0, "max_tokens": 6, "temperature": 0.7, "top_k": -1, "top_p": 1.0}
    params |= {"include_stop_str_in_output": True, "logprobs": 1, "stop": None}
    batch = {"prompt_token_ids": [ASKED], "sampling_params": params, "session_ids": ["s"]}

    async def train():
        assert await client.get_world_size() == (1, 1)
        for version in ("v1", "v2"):
            await client.pause_generation()
            await client.load_lora_adapter("skyrl-lora", str(files / version))
            await client.reset_prefix_cache(reset_running_requests=True)
            await client.resume_generation()
            output = await client.generate(batch, "skyrl-lora")
            tokens, logprobs = ASKED + output["response_ids"][0], output["response_logprobs"][0]
            assert_sampled_from(files, files / version, tokens, logprobs, 0.7)

        body = {"prompt": {"chunks": [{"tokens": ASKED}]}, "model": "skyrl-lora", "num_samples": 2}
        body |= {"sampling_params": {"max_tokens": 2}, "prompt_logprobs": True}
        sampled = await client.sample({"json": body})
        assert len(sampled["sequences"]) == 2
        assert_sampled_from(files, files / "v2", ASKED, sampled["prompt_logprobs"][1:], 1)
        await client.unload_lora_adapter("skyrl-lora")
        with pytest.raises(remote.InferenceServerHTTPError, match="/v1/load_lora_adapter"):
            await client.update_named_weights({})
        await client.teardown()

    run_async(train())


def test_the_client_with_which_prime_rl_samples(url, files):
    """That is the package `renderers`. prime-rl is not on PyPI, so its load is written out."""
    from renderers import DefaultRenderer
    from renderers.client import generate

    name = str(files / "base")  # prime-rl's adapter takes the base model's name
    renderer = DefaultRenderer(AutoTokenizer.from_pretrained(files / "base"))
    params = {"temperature": 0.7, "top_k": 5, "max_tokens": 6, "return_token_ids": True}

    async def sample(salt):
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            asked = {"messages": CHATS[0], "sampling_params": params, "cache_salt": salt}
            return await generate(client=client, renderer=renderer, model=name, **asked)

    for version in ("v1", "v2"):
        load = {"lora_name": name, "lora_path": str(files / version)}
        assert fetch(f"{url}/load_lora_adapter", load)[0] == 200
        output = run_async(sample(version))
        tokens = output["prompt_ids"] + output["completion_ids"]
        logprobs = output["completion_logprobs"]
        kept = assert_sampled_from(files, files / version, tokens, logprobs, 0.7, top_k=5)
        assert output["sampling_mask"] == kept
    assert fetch(f"{url}/v1/unload_lora_adapter", {"lora_name": name})[0] == 200


def test_arts_discovery(url, monkeypatch):
    art = import_alone(monkeypatch, "art.serving_capabilities", without=("art",))
    found = art.discover_serving_capabilities(
        base_url=url, headers=None, allow_openai_compatible=False
    )
    capabilities = run_async(found)
    assert capabilities.inplace_lora_load and not capabilities.in_flight_lora_updates
