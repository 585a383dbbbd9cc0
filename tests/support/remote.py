"""Real engine processes, driven as `Local` drives one in the test's own."""

import asyncio
import itertools
from contextlib import contextmanager

from manylora.adapters.formats.peft import read_adapter
from manylora.checkpoint.files import Checkpoint
from manylora.engine.front.replicas import connect
from manylora.models.registry import read_model
from manylora.spec.messages import Request
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings
from tests.support.deadlines import with_deadline
from tests.support.local import Answer, mix


class Remote:
    def __init__(self, base, wait):
        self.base, self.wait = base, wait
        self.adapters, self._ids = {}, itertools.count()

    async def start(self, settings):
        self.client = connect(settings, self.base, self._fetch)
        await self.client.start()

    async def _fetch(self, digest):
        return self.adapters[digest]

    def load(self, source):
        """Takes a folder or a canonical adapter, and returns its digest."""
        if not hasattr(adapter := source, "digest"):
            model = read_model(self.base)
            weights = Checkpoint.of(model, self.base).module_weight
            adapter = read_adapter(str(source), model, self.client.info.dtype, weights)
        self.adapters[adapter.digest] = adapter
        self.wait(self.client.stage(adapter))
        return adapter.digest

    def submit(self, prompt, adapter=None, adapters_from=0, pooling=None, **sampling):
        sampling = Sampling(**{"temperature": 0, "max_tokens": 6, "logprobs": 0} | sampling)
        request = Request(
            id=next(self._ids),
            prompt=prompt,
            sampling=sampling,
            adapters=mix(adapter),
            adapters_from=adapters_from,
            pooling=pooling,
        )
        answer = Answer(request)
        self.client.submit([request], answer.outputs.append)
        return answer

    def until(self, condition):
        async def poll():
            while not condition():
                await asyncio.sleep(0.002)

        self.wait(poll())

    def finish(self, *answers):
        self.until(lambda: all(answer.ended for answer in answers))
        return answers[0]


@contextmanager
def engines(base, **settings):
    settings = {"device": "cpu", "dtype": "float32", "pool_size": 2**24} | settings
    with asyncio.Runner() as runner:

        def wait(work):
            return runner.run(with_deadline(work))

        remote = Remote(base, wait)
        wait(remote.start(Settings(model=str(base), **settings)))
        try:
            yield remote
        finally:
            wait(remote.client.close())
