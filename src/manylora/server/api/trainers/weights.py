"""How trainers send their weights: SkyRL's route for an adapter, and refusals for a whole model.

TRL and ART load adapters by vLLM's route, and prime-rl by the one that SGLang has too.
"""

import msgspec
from aiohttp import web

from manylora.server.bodies import Name, convert
from manylora.server.http import json_response, read_fields
from manylora.server.routes import Route
from manylora.server.serving import load_adapter
from manylora.spec.errors import RequestError

#: The routes by which other servers take new base weights, or set up a transfer of them.
_FULL_WEIGHT_PATHS = (
    # vLLM's. Through the last, trainers call their own code in its workers.
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/collective_rpc",
    # prime-rl's and SkyRL's.
    "/init_broadcaster",
    "/fetch_weights",
    # SGLang's.
    "/init_weights_update_group",
    "/update_weights_from_disk",
    "/update_weights_from_distributed",
    "/update_weights_from_tensor",
)


class SkyRLLoadBody(msgspec.Struct):
    lora_name: Name
    lora_path: Name | None = None
    in_memory: bool = False  # the tensors came over NCCL, which is refused


async def _load_for_skyrl(request: web.Request) -> web.Response:
    """SkyRL keeps one name for a whole run, so its load always replaces."""
    body = convert(await read_fields(request), SkyRLLoadBody)
    if body.in_memory or body.lora_path is None:
        raise RequestError(
            "give the adapter's folder as lora_path, and no in_memory: tensors are not received "
            "over NCCL. In SkyRL, set trainer.policy.model.lora.sync_mode to disk.",
            "in_memory" if body.in_memory else "lora_path",
        )
    await load_adapter(request, body.lora_name, body.lora_path, replace=True)
    return json_response({"status": "ok", "lora_name": body.lora_name})


async def _refuse_full_weights(request: web.Request) -> web.Response:
    """A 400 and not a 501, since trainers repeat a request after a 5xx, for minutes."""
    raise RequestError(
        f"{request.path} is not supported: the base model's weights never change here, since all "
        "adapters share them. Train a LoRA and send it unmerged: save it with PEFT, and POST its "
        "folder to /v1/load_lora_adapter as lora_name and lora_path, or upload it with "
        "PUT /v1/adapters/NAME. See docs/rl.md."
    )


ROUTES = [
    Route(
        "POST",
        "/skyrl/v1/load_lora_adapter",
        _load_for_skyrl,
        access="admin",
        summary="Load or replace an adapter, as SkyRL does",
        body=SkyRLLoadBody,
    ),
    *(
        Route("POST", path, _refuse_full_weights, "control", "Refused: send an adapter instead")
        for path in _FULL_WEIGHT_PATHS
    ),
]
