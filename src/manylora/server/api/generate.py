"""`/generate`, which SGLang and LoRAX both have. The prompt's field tells them apart."""

from aiohttp import web

from manylora.server.api.lorax import request as lorax_request
from manylora.server.api.lorax import routes as lorax
from manylora.server.api.sglang import reply as sglang
from manylora.server.api.sglang import request as sglang_request
from manylora.server.errors import lorax_error, sglang_error
from manylora.server.http import read_fields
from manylora.server.routes import ERROR_FORMATTER, Route
from manylora.spec.errors import RequestError


async def _generate(request: web.Request) -> web.StreamResponse:
    fields = await read_fields(request)
    is_sglang = not fields.keys().isdisjoint(("text", "input_ids", "input_embeds"))
    is_lorax = "inputs" in fields
    if is_sglang == is_lorax:  # both, or neither
        raise RequestError("give either text or input_ids, as to SGLang, or inputs, as to LoRAX.")
    if is_sglang:
        return await sglang.generate(request, fields)
    request[ERROR_FORMATTER] = lorax_error
    return await lorax.generate(request, fields)


ROUTES = [
    Route(
        method,
        "/generate",
        _generate,
        access="api",
        summary="Generate as in SGLang or in LoRAX",
        body=sglang_request.SGLangBody | lorax_request.LoraxBody,
        format_error=sglang_error,
        second_dialect=("inputs", lorax_error),  # so a cluster's own errors take LoRAX's form too
    )
    for method in ("POST", "PUT")
]
