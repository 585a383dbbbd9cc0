"""From a request's `model` to an adapter. An unknown name never falls back to the base."""

from collections.abc import Container, Sequence

from manylora.spec.errors import AdapterNotFoundError, RequestError

MAX_FETCHED = 1024  # names that `--fetch-adapters` has added and that are kept


def resolve(
    model: str, lora_path: str | None, bases: Sequence[str], adapters: Container[str]
) -> str | None:
    """The name of a loaded adapter, or None for the base model."""
    found = meanings(model, bases)
    name = next((each for each in found if each in adapters), found[-1] if found else None)
    if name is not None and lora_path and lora_path != name:
        raise RequestError(
            f"model names the adapter {name!r:.300} and lora_path names {lora_path!r:.300}; "
            "give only one.",
            "lora_path",
        )
    if name is None:
        name = lora_path or None
    if name is not None and name not in adapters:
        raise AdapterNotFoundError(
            f"the model {name!r:.300} does not exist. The base model is "
            f"{' or '.join(map(repr, bases))}, and /v1/models lists the adapters."
        )
    return name


def meanings(model: str, bases: Sequence[str]) -> list[str]:
    """The adapters that `model` may stand for, in the order of looking them up."""
    if not model or model in bases:
        return []
    prefixes = [f"{base}:" for base in bases if model.startswith(f"{base}:")]
    longest = max(prefixes, key=len, default="")  # a base's name may hold a colon
    return [model, model.removeprefix(longest).strip()] if longest else [model]
