"""64 clients, disconnects, bad requests and changing adapters in a small pool, for a while.

SOAK_SECONDS (60), SOAK_DEVICE (cpu), SOAK_DTYPE (float32 on a CPU, else bfloat16) and SOAK_SEED (0)
change the run. The seed fixes what each client does, but not how they interleave.
"""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter, defaultdict, namedtuple

import aiohttp
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checks import TOLERANCE
from tests.support.deadlines import TIMEOUT, run_async, wait_until
from tests.support.launcher import fetch, serving
from tests.support.text import save_tokenizer
from tests.support.tiny import PROJECTIONS, WEIGHTS, Oracle, save_adapter, save_model

SECONDS = float(os.environ.get("SOAK_SECONDS", 60))
DEVICE = os.environ.get("SOAK_DEVICE", "cpu")
DTYPE = os.environ.get("SOAK_DTYPE", "float32" if DEVICE == "cpu" else "bfloat16")
SEED = os.environ.get("SOAK_SEED", "0")
PAGE_BYTES = 8192 if DTYPE == "float32" else 4096
ALLOWED = TOLERANCE if DTYPE == "float32" else 0.1  # an answer's root mean square error
HANG_SECONDS = 120
NAMES = [f"name/{number}" for number in range(10)]
VERSIONS = [
    *({"r": rank} for rank in (1, 4, 8, 8, 8, 16, 17, 32)),
    {"target_modules": ["q_proj", "v_proj"]},
    {"target_modules": [*PROJECTIONS, "lm_head"]},
    {"use_dora": True},
    {"use_rslora": True, "lora_alpha": 3},
]
BAD = [
    (b'{"prompt": "a"', 400),
    (b'{"prompt": %b}' % (b"[" * 5000), 400),
    (b'{"prompt": [300], "stream": true}', 400),
    (b'{"prompt": "a", "logit_bias": {"-1": 1}}', 400),
    (b'{"prompt": "a", "n": 1000}', 400),
    (b'{"prompt": "%b"}' % (b"word " * 5000), 400),
    (b'{"prompt": "a", "model": "nobody"}', 404),
    (b'{"prompt": "a", "model": "nan"}', 424),
]
#: The prompt's tokens and the answer's; then, for each of the latter, four ids and their logprobs.
Answer = namedtuple("Answer", "tokens ids values")


class Soak:
    def __init__(self, session, folders, broken):
        self.session, self.folders, self.broken = session, folders, broken
        self.deadline = time.monotonic() + SECONDS
        self.folder_of = {None: None}  # by digest
        self.answers = defaultdict(list)  # by digest
        # What each name has been told to be (None: nothing), and the last that was acknowledged.
        self.history = {name: [None] for name in NAMES}
        self.settled = dict.fromkeys(NAMES, 0)
        self.counts = Counter()
        shared = random.Random(SEED)
        self.prefixes = [shared.choices(range(3, 300), k=k) for k in (0, 0, 15, 32, 50, 100)]

    async def run(self):
        async with asyncio.TaskGroup() as tasks:
            for name in NAMES:
                tasks.create_task(self.repeat(name, self.change, name))
            for client in range(64):
                tasks.create_task(self.repeat(client, self.act))

    async def repeat(self, who, action, *arguments):
        dice = random.Random(f"{SEED} {who}")
        while time.monotonic() < self.deadline:
            async with asyncio.timeout(HANG_SECONDS):
                await action(dice, *arguments)

    async def change(self, dice, name):
        url, history, folder = f"/v1/adapters/{name}", self.history[name], dice.choice(self.folders)
        kind = dice.choices(["load", "upload", "broken", "unload"], [4, 2, 1, 2])[0]
        if kind == "broken":
            call, wanted = self.session.put(url, json={"source": str(self.broken)}), 400
        elif kind == "unload":
            call, wanted = self.session.delete(url), 200 if history[-1] else 404
            history.append(None)
        else:
            form = aiohttp.FormData()
            for part, file in (("config", "adapter_config.json"), ("weights", WEIGHTS)):
                form.add_field(part, (folder / file).read_bytes(), filename=file)
            body = {"data": form} if kind == "upload" else {"json": {"source": str(folder)}}
            call, wanted = self.session.put(url, **body), 200
            history.append(folder)
        async with call as response:
            reply = await response.json()
        assert response.status == wanted, reply
        if "digest" in reply:
            assert self.folder_of.setdefault(reply["digest"], folder) == folder
        self.settled[name] = len(history) - 1
        self.counts[kind] += 1
        await asyncio.sleep(dice.uniform(0, 0.3 if kind == "unload" else 1))

    async def act(self, dice):
        kind = dice.choices(["ask", "leave", "bad"], [7, 2, 1])[0]
        if kind == "bad":
            body, wanted = dice.choice(BAD)
            async with self.session.post("/v1/completions", data=body) as response:
                assert response.status == wanted, await response.text()
            self.counts["bad"] += 1
            return
        body = {
            "model": dice.choice(["", *NAMES]),
            "prompt": dice.choice(self.prefixes) + dice.choices(range(300), k=dice.randint(1, 40)),
            "max_tokens": dice.randint(4, 40) if dice.random() < 0.9 else 250,
            "n": dice.choice([1, 1, 1, 2]),
            "temperature": dice.choice([0, 0, 1]),
            "seed": dice.randrange(2**32),
            "stream": dice.random() < 0.6,
        }
        patience = 10 ** dice.uniform(-3, 0) if kind == "leave" else None
        try:
            await asyncio.wait_for(self.ask(body), patience)
        except TimeoutError:
            self.counts["left"] += 1

    async def ask(self, body):
        name = body["model"]
        since = self.settled.get(name)
        fixed = {"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
        async with self.session.post("/v1/completions", json=body | fixed | {"logprobs": 3}) as got:
            text = await got.text()
        possible = self.history[name][since:] if name else [None]
        if got.status == 404 and name and None in possible:
            self.counts["not found"] += 1
            return await asyncio.sleep(0.1)
        assert got.status == 200, text
        chunks = [text]
        if body["stream"]:
            *chunks, last = (line.removeprefix("data: ") for line in text.split("\n\n")[:-1])
            assert last == "[DONE]"
        chunks = [*map(json.loads, chunks)]
        assert not any("error" in chunk for chunk in chunks), chunks[-1]
        [digest] = {chunk["adapter_digest"] for chunk in chunks}
        assert (digest is None) == (not name)
        for index in range(body["n"]):
            parts = [
                part for chunk in chunks for part in chunk["choices"] if part["index"] == index
            ]
            tokens = [token for part in parts for token in part["token_ids"]]
            assert (len(tokens), parts[-1]["finish_reason"]) == (body["max_tokens"], "length")
            # Each token with its own logprob, and then the three likeliest.
            rows = [
                [(f":{token}", value), *sorted(top.items(), key=lambda each: -each[1])[:3]]
                for part in parts
                for token, value, top in zip(
                    part["token_ids"],
                    part["logprobs"]["token_logprobs"],
                    part["logprobs"]["top_logprobs"],
                    strict=True,
                )
            ]
            ids = torch.tensor([[int(key.partition(":")[2]) for key, _ in row] for row in rows])
            values = torch.tensor([[value for _, value in row] for row in rows])
            assert body["temperature"] or values[:, 0].equal(values[:, 1])
            self.answers[digest].append(Answer(body["prompt"] + tokens, ids, values))
        while digest not in self.folder_of:  # an answer can overtake the reply to its load
            await asyncio.sleep(0.01)
        assert self.folder_of[digest] in possible


@torch.inference_mode()
def errors(answers, oracle):
    found = []
    answers = sorted(answers, key=lambda answer: len(answer.tokens))
    for start in range(0, len(answers), 64):
        batch = answers[start : start + 64]
        width = len(batch[-1].tokens)
        padded = [answer.tokens + [0] * (width - len(answer.tokens)) for answer in batch]
        logits = oracle.model(input_ids=torch.tensor(padded), use_cache=False).logits
        for (tokens, ids, values), rows in zip(batch, logits, strict=True):
            wanted = rows[: len(tokens) - 1][-len(ids) :].float().log_softmax(1).gather(1, ids)
            found.append((wanted - values).square().mean().sqrt().item())
    return torch.tensor(found)


@pytest.mark.timeout(600 + 2 * SECONDS)
@pytest.mark.slow
def test_soak(tmp_path):
    base = save_tokenizer(save_model(tmp_path / "base"))
    folders = [
        save_adapter(tmp_path / f"v{seed}", base, seed, strength=0.5, **config)
        for seed, config in enumerate(VERSIONS)
    ]
    nan, broken = (save_adapter(tmp_path / name, base, 99) / WEIGHTS for name in ("nan", "broken"))
    save_file({key: tensor * 1e30 for key, tensor in load_file(nan).items()}, nan)
    broken.write_bytes(broken.read_bytes()[:-9])
    sizes = "--pool-size", 160 * PAGE_BYTES, "--host-cache", 100 * PAGE_BYTES
    flags = *sizes, "--max-num-batched-tokens", 128, "--dtype", DTYPE, "--lora", f"nan={nan.parent}"

    async def run(url):
        unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(url, **unlimited) as session:
            await (soak := Soak(session, folders, broken.parent)).run()
        return soak

    with serving(base, *flags, device=DEVICE) as server:
        soak = run_async(run(server.url), SECONDS + TIMEOUT)
        for name in ("nan", *NAMES):
            fetch(f"{server.url}/v1/unload_lora_adapter", {"lora_name": name})

        def pool():
            return fetch(f"{server.url}/v1/adapters")[1]["pool"]

        deadline = time.monotonic() + 20
        wait_until(lambda: not (pool()["kv"] or pool()["adapters"]) or time.monotonic() > deadline)
        assert pool()["free"] + pool()["cached"] == pool()["bytes"], pool()
        metrics = fetch(f"{server.url}/metrics")[1]
        server.process.terminate()
        assert server.wait() == 0
    assert not [line for line in server.log if "Traceback" in line or " ERROR " in line]
    for name in ("num_preemptions", "prefix_cache_hits", "pool_evictions"):
        soak.counts[name] = float(re.search(rf":{name}_total{{.*}} (.+)", metrics)[1])
    assert len(soak.counts) == 10 and all(soak.counts.values()), soak.counts

    oracles = {digest: Oracle(base, soak.folder_of[digest]) for digest in soak.answers}
    right = torch.cat([errors(soak.answers[digest], oracles[digest]) for digest in oracles])
    wrong = torch.cat(
        [errors(soak.answers[d][:8], oracles[o]) for d in oracles for o in oracles if o != d]
    )
    print(f"{len(right)} answers of {len(oracles)} versions; {dict(soak.counts)}")
    print(f"errors up to {right.max():.2g}; by another version from {wrong.min():.2g}")
    assert len(right) > 64 and right.max() < ALLOWED < wrong.min()
