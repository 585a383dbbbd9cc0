"""One process of streaming clients, for `through_http.py`, which sends it a `Job`."""

import sys

import msgspec
import uvloop

from manylora.bench.http_client import HttpClient
from manylora.bench.load import drive
from manylora.bench.workload import Workload


class Job(msgspec.Struct):
    url: str
    words: list[str]  # each is one token
    workload: Workload
    adapters: list[str]


class InWords(HttpClient):
    """Sends text, so that the server has to tokenize it."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.url, "", len(job.words))
        self.words = job.words

    async def send(self, prompt, sampling, trace) -> None:
        await super().send("".join([self.words[i] for i in prompt]), sampling, trace)


async def main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.readline(), type=Job)
    async with InWords(job) as remote:
        print("ready", flush=True)
        if sys.stdin.buffer.readline():  # all processes start together
            traces = await drive(remote, job.workload, job.adapters)
            sys.stdout.buffer.write(msgspec.json.encode(traces))


if __name__ == "__main__":
    uvloop.run(main())
