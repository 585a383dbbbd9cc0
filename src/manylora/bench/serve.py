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
    settings: Settings, real: Mapping[str, str], pinned: Collection[str], workload: Workload
) -> Report:
    """Draws from the `real` adapters, by name and source, or else from generated ones."""
    # Imported here because these load torch, which measuring a URL can do without.
    from manylora.bench.in_process_client import InProcessClient
    from manylora.frontend.frontend import Frontend

    with with_shape(settings) as shaped:
        async with Frontend(shaped, real, pinned=pinned) as frontend:
            _check_length(workload, frontend.engine.info.max_model_len)
            local, began = InProcessClient(frontend), time.perf_counter()
            adapters = _drawn(workload, list(real)) if real else await local.stage(workload)
            if adapters and not real:
                seconds = time.perf_counter() - began
                logger.info("Staged %d adapters in %.1f s", len(set(adapters)), seconds)
            # On an adapter of its own, so that those that are measured start off the device.
            warm_up = workload.warm_up()
            spare = [] if real else await local.stage(warm_up, "warm-up")
            check_warm_up(await local.measure(warm_up, spare))
            return await local.measure(workload, adapters)


async def over_http(
    url: str, model: str, names: Sequence[str], workload: Workload, vocab: int, api_key: str | None
) -> Report:
    """Draws from the adapters that the server has under `names`."""
    from manylora.bench.http_client import HttpClient

    async with HttpClient(url, model, vocab, api_key) as remote:
        # On an adapter, since other servers compile their adapter kernels on first use.
        warm_up = workload.warm_up()
        check_warm_up(await remote.measure(warm_up, _drawn(warm_up, names)))
        return await remote.measure(workload, _drawn(workload, names))


def check_warm_up(report: Report) -> None:
    if report.failed:
        raise GenerationError(f"the warm-up failed: {next(iter(report.errors))}")


def _check_length(workload: Workload, context: int) -> None:
    """Streams under replacements are cut off, so theirs need not fit."""
    length = workload.input_len + workload.output_len
    if length > context and not workload.replacements:
        raise RequestError(
            f"--input-len and --output-len add up to {length} tokens, but the engine's longest "
            f"sequence is {context}."
        )


def _drawn(workload: Workload, names: Sequence[str]) -> list[str]:
    return [names[i] for i in workload.draws()]
