"""The `args` of the application in Ray Serve's config file."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from manylora.spec.errors import ModelError
from manylora.spec.settings import parse_size

_SIZES = ("cache_size", "max_body_size", "max_upload_size")
_OURS = {
    "--host": "http_options has the address",
    "--hostname": "http_options has the address",
    "--port": "http_options has the address",
    "--state-dir": "the store keeps what is loaded",
}


class Config(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    serve: Annotated[list[str], msgspec.Meta(min_length=1)]  # what follows `manylora serve`
    store: Annotated[str, msgspec.Meta(min_length=1)]
    cache_size: int = 50 * 2**30  # of each replica's disk
    max_body_size: int = 16 * 2**20  # that the ingress holds; a larger load goes by the store
    max_upload_size: int = 16 * 2**30


def read_config(args: Mapping[str, Any]) -> Config:
    given = {key: parse_size(str(each)) if key in _SIZES else each for key, each in args.items()}
    if isinstance(flags := given.get("serve"), list):  # YAML reads the 2 of `--tp, 2` as a number
        given["serve"] = [str(each) if type(each) in (int, float) else each for each in flags]
    try:
        config = msgspec.convert(given, Config)
    except msgspec.ValidationError as error:
        raise ModelError(f"the application's args are wrong: {error}") from None
    for argument in config.serve:
        if reason := _OURS.get(flag := argument.partition("=")[0].replace("_", "-")):
            raise ModelError(f"remove {flag} from `serve`: in a cluster, {reason}.")
    if "://" not in config.store and not config.store.startswith("/"):
        raise ModelError("`store` must be a URL, or an absolute path that every machine shares.")
    return config
