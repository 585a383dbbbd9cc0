"""One whole benchmark: start or reach a server, warm it up, and measure."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence

from manylora.bench.report import Report
from manylora.bench.shapes import with_shape
from manylora.bench.workload import Workload
from manylora.spec.errors import GenerationError, RequestError
from manylora.spec.settings import Settings

logger = logging.getLogger("manylora")


async def in_process(
    settings: Settings, sources: Mapping[str, str], pinned: Collection[str], workload: Workload
) -> Report:
    """Start an engine and measure the workload on it.

    Requests draw from the adapters in `sources`, which maps names to folders or hub ids. If it is
    empty, they draw from generated adapters. Those named in `pinned` stay on the device.
    """
    # Imported here because these load torch, which measuring a URL can do without.
    from manylora.bench.in_process_client import InProcessClient
    from manylora.frontend.frontend import Frontend

    with with_shape(settings) as shaped:  # a model named like llama-3.1-8b gets dummy weights
        async with Frontend(shaped, sources, pinned=pinned) as frontend:
            _check_length(workload, frontend.engine.info.max_model_len)
            client = InProcessClient(frontend)
            # The warm-up runs on the base model or on a spare adapter, so that the measured
            # adapters start off the device.
            warm_up = workload.warm_up()
            if sources:
                adapters = _drawn(workload, list(sources))
                spare = []
            else:
                began = time.perf_counter()
                adapters = await client.stage(workload)  # generates them, into the host cache
                if adapters:
                    seconds = time.perf_counter() - began
                    logger.info("Staged %d adapters in %.1f s", len(set(adapters)), seconds)
                spare = await client.stage(warm_up, "warm-up")
            check_warm_up(await client.measure(warm_up, spare))
            return await client.measure(workload, adapters)


async def over_http(
    url: str, model: str, names: Sequence[str], workload: Workload, vocab: int, api_key: str | None
) -> Report:
    """Measure the workload on a running server, drawing from its adapters called `names`."""
    from manylora.bench.http_client import HttpClient

    async with HttpClient(url, model, vocab, api_key) as client:
        # The warm-up uses an adapter, since other servers compile LoRA kernels on first use.
        warm_up = workload.warm_up()
        check_warm_up(await client.measure(warm_up, _drawn(warm_up, names)))
        return await client.measure(workload, _drawn(workload, names))


def check_warm_up(report: Report) -> None:
    if report.failed:
        raise GenerationError(f"the warm-up failed: {next(iter(report.errors))}")


def _check_length(workload: Workload, context: int) -> None:
    """Refuse requests longer than the context.

    A workload with `replacements` is exempt. It replaces an adapter while requests stream from it,
    and cancels them after the last replacement, so they need not reach their full length.
    """
    length = workload.input_len + workload.output_len
    if length > context and not workload.replacements:
        raise RequestError(
            f"--input-len and --output-len add up to {length} tokens, but the engine's longest "
            f"sequence is {context}."
        )


def _drawn(workload: Workload, names: Sequence[str]) -> list[str]:
    """The name of each request's adapter."""
    return [names[i] for i in workload.draws()]
