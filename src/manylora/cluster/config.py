"""The `args` of the application in Ray Serve's config file."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.settings import parse_size

_SIZES = ("cache_size", "max_body_size", "max_upload_size")
#: The flags of `manylora serve` that the cluster decides itself, and why.
_REFUSED_FLAGS = {
    "--host": "http_options has the address",
    "--hostname": "http_options has the address",
    "--port": "http_options has the address",
    "--state-dir": "the store keeps what is loaded",
}


class ClusterConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    serve: Annotated[list[str], msgspec.Meta(min_length=1)]  # what follows `manylora serve`
    store: Annotated[str, msgspec.Meta(min_length=1)]  # the shared storage's URL or folder
    cache_size: int = 50 * 2**30  # of adapters' files on each replica's disk
    # The ingress holds a request's body in memory up to `max_body_size`. A larger one, such as an
    # adapter's upload, reaches a replica through the store, and may have up to `max_upload_size`.
    max_body_size: int = 16 * 2**20
    max_upload_size: int = 16 * 2**30


def read_config(args: Mapping[str, Any]) -> ClusterConfig:
    given = dict(args)
    for key in _SIZES:
        if key in given:
            given[key] = parse_size(str(given[key]))
    if isinstance(given.get("serve"), list):
        given["serve"] = [_number_to_text(argument) for argument in given["serve"]]
    try:
        config = msgspec.convert(given, ClusterConfig)
    except msgspec.ValidationError as error:
        raise ModelError(f"the application's args are wrong: {error}") from None
    for argument in config.serve:
        flag = argument.partition("=")[0].replace("_", "-")
        if flag in _REFUSED_FLAGS:
            raise ModelError(f"remove {flag} from `serve`: in a cluster, {_REFUSED_FLAGS[flag]}.")
    if "://" not in config.store and not config.store.startswith("/"):
        raise ModelError("`store` must be a URL, or an absolute path that every machine shares.")
    return config


def _number_to_text(argument: Any) -> Any:
    """YAML reads the 2 in `[--tp, 2]` as a number, but a command line takes text."""
    return str(argument) if type(argument) in (int, float) else argument
