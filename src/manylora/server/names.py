"""From a request's `model` to an adapter. An unknown name never falls back to the base."""

from collections.abc import Container, Sequence

from manylora.spec.errors import AdapterNotFoundError, RequestError


def resolve(
    model: str, lora_path: str | None, bases: Sequence[str], adapters: Container[str]
) -> str | None:
    """The name of a loaded adapter, or None for the base model."""
    name = _named(model, bases, adapters)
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


def _named(model: str, bases: Sequence[str], adapters: Container[str]) -> str | None:
    if not model or model in bases:
        return None
    if model not in adapters:
        for base in sorted(bases, key=len, reverse=True):  # a base's name may hold a colon
            if model.startswith(f"{base}:"):
                return model[len(base) + 1 :].strip()
    return model
