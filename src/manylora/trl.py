"""A `rollout_func` with which TRL's `GRPOTrainer` samples from a manylora server.

    trainer = GRPOTrainer(..., peft_config=LoraConfig(), rollout_func=Rollouts(url, "my-job"))

By itself, that trainer needs vLLM installed, and sends it the whole merged model. This uploads only
the LoRA, over HTTP, so the server may be on another machine and serve other jobs too. TRL's
`AsyncGRPOTrainer` needs none of this. An adapter's *digest* is the server's hash of its content.
"""

import asyncio
import io
import json
import random
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

import aiohttp
import safetensors.torch
from transformers import AutoConfig

from manylora.frontend.library.trainer_weights import from_trainer
from manylora.spec.errors import AdapterError, EngineError, ManyloraError, RequestError

Json = dict[str, Any]


class Rollouts:
    """Uploads the trainer's LoRA as the adapter `name` after each step, and samples from it.

    `api_key` is the server's admin key, if it has one. `timeout` is in seconds, for one request.
    """

    def __init__(
        self, url: str, name: str, api_key: str | None = None, timeout: float = 1800
    ) -> None:
        self._url = url.rstrip("/")
        self._name = name
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = aiohttp.ClientTimeout(total=timeout)
        self._base_vocab: int | None = None
        self._uploaded_step: int | None = None
        self._digest: str | None = None  # of that step's weights

    def __call__(self, prompts: list[Any], trainer: Any) -> Json:
        """One completion for each prompt. TRL repeats a prompt for each sample of its group."""
        prompt_ids = _tokenize(prompts, trainer)
        step = trainer.state.global_step
        upload = self._adapter_files(trainer) if step != self._uploaded_step else None
        work = self._upload_and_sample(upload, prompt_ids, _sampling_params(trainer))
        # In a notebook this thread runs an event loop already, so the work gets its own.
        with ThreadPoolExecutor(1) as thread:
            choices = thread.submit(asyncio.run, work).result()
        self._uploaded_step = step
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [choice["token_ids"] for choice in choices],
            "logprobs": [
                [entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in choices
            ],
        }

    def _adapter_files(self, trainer: Any) -> dict[str, bytes]:
        """The parts of an upload. Each of several processes sends them, and all are the same."""
        model = trainer.accelerator.unwrap_model(trainer.model)
        if not hasattr(model, "peft_config"):
            raise AdapterError(
                "only a LoRA can be sent to the server; give the trainer peft_config."
            )
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise AdapterError(
                "Rollouts needs the whole LoRA in each process: no FSDP or DeepSpeed."
            )
        if self._base_vocab is None:  # if the trainer has added tokens, their rows are sent too
            self._base_vocab = AutoConfig.from_pretrained(model.config.name_or_path).vocab_size
        weights = from_trainer(model, None, self._base_vocab)
        # Copies, since safetensors refuses tensors that share memory, as a tied head's do.
        tensors = {name: each.to("cpu", copy=True) for name, each in weights.tensors.items()}
        return {
            "config": json.dumps(weights.config).encode(),
            "weights": safetensors.torch.save(tensors),
        }

    async def _upload_and_sample(
        self, upload: Mapping[str, bytes] | None, prompt_ids: Sequence[list[int]], params: Json
    ) -> list[Json]:
        """Each prompt's choice, from `/inference/v1/generate`."""
        connector = aiohttp.TCPConnector(limit=0)  # all prompts go at once, to share a batch
        async with aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=self._timeout
        ) as session:
            if upload is not None:
                form = aiohttp.FormData()
                for part, data in upload.items():
                    form.add_field(part, io.BytesIO(data), filename=part)
                path = f"/v1/adapters/{quote(self._name, safe='')}"
                self._digest = (await self._ask(session, "PUT", path, data=form))["digest"]
            # The trainer has seeded `random`, so a run can be repeated.
            seeded = [params | {"seed": random.getrandbits(63)} for _ in prompt_ids]
            sampling = (
                self._sample(session, *pair) for pair in zip(prompt_ids, seeded, strict=True)
            )
            return await asyncio.gather(*sampling)

    async def _sample(self, session: aiohttp.ClientSession, ids: list[int], params: Json) -> Json:
        body = {"model": self._name, "token_ids": ids, "sampling_params": params}
        reply = await self._ask(session, "POST", "/inference/v1/generate", json=body)
        if reply["adapter_digest"] not in (self._digest, None):  # None: an aLoRA was not invoked
            raise AdapterError(
                f"someone else has replaced the adapter {self._name!r}. Give each job its own name."
            )
        [choice] = reply["choices"]
        if choice["finish_reason"] == "abort":
            raise EngineError("the server has aborted a rollout, as /pause does by default.")
        return choice

    async def _ask(
        self, session: aiohttp.ClientSession, method: str, path: str, **body: Any
    ) -> Json:
        try:
            async with session.request(method, self._url + path, **body) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineError(f"{self._url} does not answer: {error!r}") from error
        if response.status != 200:
            raise ManyloraError(f"{method} {path} got the status {response.status}: {text:.1000}")
        return json.loads(text)


def _tokenize(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """Texts or conversations as token ids, by the trainer's tokenizer and chat template."""
    # A model with a vision tower has a processor, which holds the tokenizer.
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if isinstance(prompts[0], str):
        return tokenizer(prompts)["input_ids"]
    for messages in prompts:
        for message in messages:
            parts = message.get("content")
            if isinstance(parts, list) and any(part["type"] != "text" for part in parts):
                raise RequestError("Rollouts takes text only, and a prompt has an image.")
    return tokenizer.apply_chat_template(
        prompts,
        tools=trainer.tools or None,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        return_dict=False,
        **trainer.chat_template_kwargs,
    )


def _sampling_params(trainer: Any) -> Json:
    """The `GRPOConfig`'s sampling. As with vLLM, its `generation_kwargs` are vLLM's fields."""
    config = trainer.args
    return {
        "max_tokens": config.max_completion_length,
        "temperature": config.temperature,
        "top_k": config.top_k,
        "top_p": config.top_p,
        "min_p": config.min_p,
        "repetition_penalty": config.repetition_penalty,
        "stop_token_ids": trainer.eos_token_ids,
        "logprobs": 0,
        "logprobs_mode": "processed_logprobs",
        **(config.generation_kwargs or {}),
    }
