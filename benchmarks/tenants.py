"""Measures the CPU time that a request costs a server with many tenants, and one with none.

    python -m benchmarks.tenants [--tenants N] [--tokens N]

Both servers have a tiny random model, a state directory and one uploaded adapter for each customer.
On the first, all customers have one API key. On the second, each is a tenant with all limits set.
They take turns at answering one request of every customer. Each request has a cache salt, so that
both compute the same tokens.
"""

import argparse
import asyncio
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import psutil

from tests.support.hosting import Client
from tests.support.launcher import Server, serving
from tests.support.text import save_tokenizer
from tests.support.tiny import save_adapter, save_model

LIMITS = {"requests_per_minute": 10**6, "tokens_per_minute": 10**9, "max_concurrent": 64}
LIMITS |= {"max_adapters": 10, "max_bytes": 10**9}
CONCURRENCY = 32
Customer = tuple[str, str]  # its key, and its adapter's name


def add_customers(server: Server, adapter: Path, count: int, as_tenants: bool) -> list[Customer]:
    admin = Client(server.url, "admin")
    customers = []
    for number in range(count):
        if as_tenants:
            tenant = admin.new_tenant(f"t{number}", limits=LIMITS)
            tenant.upload("sql", adapter).ok()
            customers.append((tenant.key, "sql"))
        else:
            admin.upload(f"t{number}/sql", adapter).ok()
            customers.append(("plain", f"t{number}/sql"))
    return customers


async def ask_once_each(url: str, customers: list[Customer], tokens: int) -> None:
    connector = aiohttp.TCPConnector(limit=CONCURRENCY)
    async with aiohttp.ClientSession(connector=connector) as session:

        async def ask(number: int, key: str, model: str) -> None:
            body = {"model": model, "prompt": "in the night", "cache_salt": str(number)}
            body |= {"max_tokens": tokens, "ignore_eos": True}
            headers = {"Authorization": f"Bearer {key}"}
            async with session.post(f"{url}/v1/completions", json=body, headers=headers) as reply:
                reply.raise_for_status()
                await reply.read()

        await asyncio.gather(*(ask(number, *each) for number, each in enumerate(customers)))


def microseconds(server: Server, customers: list[Customer], tokens: int) -> tuple[float, float]:
    """The CPU time for one request, in the HTTP process and in the engine's."""
    processes = psutil.Process(server.process.pid), server.engine
    before = [sum(process.cpu_times()[:2]) for process in processes]
    asyncio.run(ask_once_each(server.url, customers, tokens))
    front, engine = (
        (sum(process.cpu_times()[:2]) - start) / len(customers) * 1e6
        for process, start in zip(processes, before, strict=True)
    )
    return front, engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=16, help="of each answer")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        base = save_tokenizer(save_model(folder / "base"))
        adapter = save_adapter(folder / "adapter", base)
        flags = ["--api-key", "plain", "--admin-api-key", "admin", "--pool-size", "64MiB"]
        sides = {}
        for side, as_tenants in (("no tenants", False), (f"{arguments.tenants} tenants", True)):
            launch = serving(base, *flags, "--speculation", "off", "--state-dir", folder / side)
            server = stack.enter_context(launch)
            sides[side] = server, add_customers(server, adapter, arguments.tenants, as_tenants)
        times: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
        for _ in range(1 + arguments.rounds):  # the first warms up
            for side, (server, customers) in sides.items():
                times[side].append(microseconds(server, customers, arguments.tokens))
    # Neighbouring rounds meet the same load on the machine, so their ratio varies least.
    pairs = list(zip(*times.values(), strict=True))[1:]
    in_front = statistics.median(hosted[0] / plain[0] for plain, hosted in pairs)
    in_all = statistics.median(sum(hosted) / sum(plain) for plain, hosted in pairs)
    print(f"median ratio: {in_front:.3f} in the HTTP process, {in_all:.3f} with the engine")
    for side, rounds in times.items():
        front, engine = (statistics.median(each) for each in zip(*rounds[1:], strict=True))
        print(f"{side:>14}: {front:6.0f} us in the HTTP process, {engine:6.0f} us in the engine")


if __name__ == "__main__":
    main()
