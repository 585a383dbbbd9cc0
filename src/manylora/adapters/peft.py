"""From PEFT's files to an `Adapter` that gives PEFT's answers, or to a refusal that says why."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter, Lora
from manylora.adapters.config import MERGE, Config, read_config
from manylora.adapters.digest import make_adapter
from manylora.adapters.keys import assign_roles, describe
from manylora.adapters.sources import locate
from manylora.adapters.tensors import FLOATS, SAVE_AGAIN, read_tensors, wrong_type
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec
from manylora.spec.sites import EMBEDDING, HEAD, model_sites

__all__ = ["BaseWeight", "convert", "make_adapter", "read_adapter"]

#: A module's matrix in the base checkpoint, by its path; None if the weights are dummies.
BaseWeight = Callable[[str], Tensor | None]

_COMPARED_ROWS = 2048  # at a time, so that casting a vocabulary takes little memory


def read_adapter(source: str, model: ModelSpec, dtype: str, base_weight: BaseWeight) -> Adapter:
    """Read a folder or a hub id. Raises `AdapterError`, or its kind `AdapterNotFoundError`."""
    files = locate(source)
    config = read_config(files.config)
    return convert(config, read_tensors(files.weights), model, dtype, base_weight)


def convert(
    config: Config,
    tensors: Mapping[str, Tensor],
    model: ModelSpec,
    dtype: str,
    base_weight: BaseWeight,
) -> Adapter:
    """Account for every tensor, named as PEFT saves it."""
    shapes = model_sites(model).modules
    roles = assign_roles(tensors, shapes, config)
    modules = {}
    for path, (rank, scale) in config.ranks_and_scales(list(roles.a)).items():
        a, b = _matrix(tensors, roles.a[path]), _matrix(tensors, roles.b[path])
        _check_factors(path, a, b, rank, shapes[path], config)
        modules[path] = Lora(a, b.T, scale)
    for path, key in roles.base.items():
        saved = _matrix(tensors, key)
        _check_saved_shape(path, saved, shapes[path], config)
        base = base_weight(EMBEDDING if path == HEAD and model.tied else path)
        if base is not None and not _is_copy(saved, base):
            raise AdapterError(
                f"{key!r} differs from this model's matrix, and replacing it is not supported. "
                f"If it was trained: {MERGE} If not: {config.base_advice}"
            )
    return make_adapter(modules, getattr(torch, dtype))


def _matrix(tensors: Mapping[str, Tensor], key: str) -> Tensor:
    tensor = tensors[key]
    if tensor.dtype not in FLOATS.values():
        raise wrong_type(key, str(tensor.dtype))
    if tensor.ndim != 2 or not tensor.numel():
        raise AdapterError(
            f"{key!r:.200} has the shape {list(tensor.shape)}, and is no matrix. {SAVE_AGAIN}"
        )
    return tensor


def _check_factors(
    path: str, a: Tensor, b: Tensor, rank: int, shape: tuple[int, int], config: Config
) -> None:
    (outputs, inputs), module = shape, path.rpartition(".")[2]
    if a.shape[1] != inputs:
        raise AdapterError(
            f"{describe(path, 'lora_A')} is {_size(a)}, but this model's {module} takes {inputs} "
            f"inputs. {_advice(config, path == EMBEDDING and len(b) == outputs)}"
        )
    if len(b) != outputs:
        raise AdapterError(
            f"{describe(path, 'lora_B')} is {_size(b)}, but this model's {module} gives {outputs} "
            f"outputs. {_advice(config, path == HEAD)}"
        )
    # The scale depends on the rank, so a config that disagrees leaves it unknown.
    if not len(a) == b.shape[1] == rank:
        raise AdapterError(
            f"{describe(path, 'lora_A')} is {_size(a)} and its lora_B is {_size(b)}, but the "
            f"config gives it rank {rank}. Use the config that was saved with these weights."
        )


def _check_saved_shape(path: str, saved: Tensor, shape: tuple[int, int], config: Config) -> None:
    rows, columns = reversed(shape) if path == EMBEDDING else shape
    if saved.shape != (rows, columns):
        resized = path in (EMBEDDING, HEAD) and saved.shape[1] == columns
        raise AdapterError(
            f"the saved {describe(path, 'weight')} is {_size(saved)}, but this model's is "
            f"{rows} x {columns}. {_advice(config, resized)}"
        )


def _is_copy(saved: Tensor, base: Tensor) -> bool:
    """Whether `saved` is `base` as a trainer held it: unchanged, or rounded to 16 bits."""
    if saved.dtype == base.dtype and torch.equal(saved, base):
        return True
    runs = list(zip(saved.split(_COMPARED_ROWS), base.split(_COMPARED_ROWS), strict=True))
    return any(
        all(torch.equal(theirs.float(), ours.to(held).float()) for theirs, ours in runs)
        for held in (torch.float32, torch.bfloat16, torch.float16)
    )


def _advice(config: Config, resized: bool) -> str:
    if resized:
        return f"The vocabulary was resized, which is not supported. {MERGE}"
    return config.base_advice


def _size(matrix: Tensor) -> str:
    return f"{matrix.shape[0]} x {matrix.shape[1]}"
