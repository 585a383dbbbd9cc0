"""From the names in a request to an adapter. An unknown name never falls back to the base model.

A *model name* is what a client puts in `model` or `adapter_id`: a name of the base model, an
adapter's name, or `BASE:ADAPTER`.
"""

from collections.abc import Container, Sequence

from manylora.spec.errors import AdapterNotFoundError, RequestError

# `--fetch-adapters` loads unknown names on demand. A server or a cluster keeps at most so many.
MAX_FETCHED = 1024


def resolve(
    model: str, lora_path: str | None, bases: Sequence[str], adapters: Container[str]
) -> str | None:
    """The loaded adapter that a request selects, or None for the base model.

    `lora_path` is SGLang's field, and holds an adapter's name despite its spelling. `bases` are the
    base model's names, and `adapters` those of the loaded adapters.
    """
    candidates = meanings(model, bases)
    if model in bases and model in adapters:  # with --load-inplace, an adapter may take that name
        candidates = [model]
    found = next((each for each in candidates if each in adapters), None)
    name = found
    if name is None and candidates:
        name = candidates[-1]  # for the errors below
    if name is not None and lora_path and lora_path != name:
        raise _two_adapters(name, lora_path, "lora_path")
    if name is None:
        name = lora_path or None
    if found is None and name is not None and name not in adapters:
        raise AdapterNotFoundError(
            f"the model {name!r:.300} does not exist. The base model is "
            f"{' or '.join(map(repr, bases))}, and /v1/models lists the adapters."
        )
    return name


def one_model_name(model: str, adapter_id: str, bases: Sequence[str]) -> str:
    """The model name of a request that has two fields for it. An adapter wins over the base."""
    by_model = meanings(model, bases)
    by_adapter_id = meanings(adapter_id, bases)
    if by_model and by_adapter_id and set(by_model).isdisjoint(by_adapter_id):
        raise _two_adapters(model, adapter_id, "adapter_id")
    if by_model:
        return model
    return adapter_id or model


def meanings(model: str, bases: Sequence[str]) -> list[str]:
    """The adapters that a model name may stand for, in the order of looking them up."""
    if not model or model in bases:
        return []
    prefixes = [f"{base}:" for base in bases if model.startswith(f"{base}:")]
    if not prefixes:
        return [model]
    longest = max(prefixes, key=len)  # a base's name may hold a colon
    return [model, model.removeprefix(longest).strip()]


def _two_adapters(first: str, second: str, param: str) -> RequestError:
    return RequestError(
        f"the request names the adapter {first!r:.300}, and {param} names {second!r:.300}; "
        "give only one.",
        param,
    )
