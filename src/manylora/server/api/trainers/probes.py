"""What trainers ask about a server before they use it, answered as vLLM would answer."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from manylora.frontend.frontend import Frontend
from manylora.server.bodies import convert
from manylora.server.http import FRONTEND, json_response
from manylora.server.routes import Route
from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.errors import EngineError
from manylora.spec.options import ServerOptions

#: Stands for vLLM's limits on the number and the rank of adapters. Here only memory limits them.
_NO_LIMIT = 2**20
_LIVENESS_SECONDS = 30


class WorldSizeQuery(msgspec.Struct):
    include_dp: bool = True


def vllm_config(frontend: Frontend, options: ServerOptions) -> dict[str, Any]:
    """The parts of vLLM's `VllmConfig` that have a meaning here, for `/server_info`."""
    settings = frontend.settings
    info = frontend.engine.info
    return {
        "model_config": {
            "model": frontend.shown_path(settings.model),
            "served_model_name": frontend.names[0],
            "dtype": f"torch.{info.dtype}",
            "max_model_len": info.max_model_len,
            "max_logprobs": frontend.quotas.max_logprobs,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": options.return_sampling_mask,
        },
        "lora_config": {
            "max_lora_rank": _NO_LIMIT,
            "max_loras": _NO_LIMIT,
            "max_cpu_loras": _NO_LIMIT,
        },
        "parallel_config": {
            "tensor_parallel_size": settings.tp,
            "pipeline_parallel_size": 1,
            # Above 1, trainers take it that a load reaches only one replica, and send full
            # weights instead. Here one load reaches all replicas.
            "data_parallel_size": 1,
        },
        "scheduler_config": {
            "max_num_seqs": info.max_num_seqs,
            "max_num_batched_tokens": info.max_num_batched_tokens,
        },
        "cache_config": {
            "block_size": BLOCK_TOKENS,
            "enable_prefix_caching": settings.prefix_caching,
        },
    }


async def _world_size(request: web.Request) -> web.Response:
    """The number of this server's ranks, or with `include_dp=false` that of one replica's."""
    query = convert(dict(request.query), WorldSizeQuery)
    settings = request[FRONTEND].settings
    replicas = settings.replicas if query.include_dp else 1
    return json_response({"world_size": settings.tp * replicas})


async def _liveness(request: web.Request) -> web.Response:
    """prime-rl's probe. Unlike `/health`, it needs an answer from the engine's loop."""
    try:
        async with asyncio.timeout(_LIVENESS_SECONDS):
            await request[FRONTEND].engine.stats()
    except TimeoutError:
        raise EngineError(f"the engine has not answered for {_LIVENESS_SECONDS} s.") from None
    return json_response({"status": "ok"})


async def _art_capabilities(request: web.Request) -> web.Response:
    """ART's word for any server but its own is "openai_compatible", whose protocol is number 0."""
    return json_response(
        {"runtime": "openai_compatible", "protocol_version": 0, "inplace_lora_load": True}
    )


async def _finish_session(request: web.Request) -> web.Response:
    """SkyRL tells its router of each episode's end, and logs a warning unless that succeeds."""
    return json_response({"status": "ok"})


ROUTES = [
    Route("GET", "/get_world_size", _world_size, "api", "The number of ranks"),
    Route("GET", "/liveness", _liveness, "open", "200 if the engine answers, else 503"),
    Route("GET", "/art/capabilities", _art_capabilities, "api", "What ART may use"),
    Route("POST", "/finish_session", _finish_session, "api", "No effect: there are no sessions"),
]
