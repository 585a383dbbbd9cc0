"""One process of streaming clients, for `through_http.py`, which starts it.

It reads a `ClientJob` as one line of JSON, answers "ready", and waits for another line, so that all
processes start together. Then it sends its requests, and writes their traces as JSON.
"""

import sys

import msgspec
import uvloop

from manylora.bench.http_client import HttpClient
from manylora.bench.load import drive
from manylora.bench.workload import Workload


class ClientJob(msgspec.Struct):
    """This process's share of a workload."""

    url: str
    words: list[str]  # each is one token
    workload: Workload
    adapters: list[str]  # of each request


class TextClient(HttpClient):
    """Sends a word for each of a prompt's ids, so that the server has to tokenize it."""

    def __init__(self, job: ClientJob) -> None:
        super().__init__(job.url, "", len(job.words))
        self.words = job.words

    async def send(self, prompt, sampling, trace) -> None:
        await super().send("".join([self.words[i] for i in prompt]), sampling, trace)


async def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=ClientJob)
    async with TextClient(job) as client:
        print("ready", flush=True)
        if sys.stdin.buffer.readline():
            traces = await drive(client, job.workload, job.adapters)
            sys.stdout.buffer.write(msgspec.json.encode(traces))


if __name__ == "__main__":
    uvloop.run(main())
