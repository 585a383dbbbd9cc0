"""Reads what a folder of sentence-transformers says about its task head, or refuses by name.

A *task head* is all that turns a text's hidden states into a result. modules.json lists *modules*
that run in turn, each with a subfolder for its settings. Two chains are served:

    an embedding      Transformer, Pooling, at most one Dense, and perhaps Normalize
    a cross encoder   Transformer alone, with the head of a sequence classifier
"""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec.structs import replace
from torch import Tensor

from manylora.adapters.formats.task_heads import DENSE_KEYS
from manylora.adapters.formats.tensors import read_tensors
from manylora.adapters.storage.adapter_files import (
    DENSE_WEIGHTS,
    MAX_TEXT_BYTES,
    MODULE_FOLDERS,
    MODULES,
)
from manylora.spec.errors import AdapterError
from manylora.spec.pooling import Activation, PoolingMode, Similarity, TaskHead
from manylora.spec.settings import format_size

T = TypeVar("T")
_Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_ELSEWHERE = "Serve it with sentence-transformers."
_SENTENCE = "sentence_embedding"  # the feature that Pooling writes, and later modules change
_CHAINS = (
    ["Transformer", "Pooling"],
    ["Transformer", "Pooling", "Normalize"],
    ["Transformer", "Pooling", "Dense"],
    ["Transformer", "Pooling", "Dense", "Normalize"],
)
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
}
#: Before version 5.4, each mode had a flag.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
#: Settings of the Transformer module that are followed, or that do not change a result.
_TRANSFORMER_SETTINGS = (
    *("max_seq_length", "transformer_task", "modality_config", "module_output_name"),
    "unpad_inputs",
)
_NO_LIMIT = 2**31  # a tokenizer without a limit saves 1e30


class _Module(msgspec.Struct):
    type: str
    path: str


class _ModelSettings(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity | None = None
    truncate_dim: _Positive | None = None
    activation_fn: str | None = None  # a cross encoder's


class _Transformer(msgspec.Struct):
    max_seq_length: _Positive | None = None
    transformer_task: str | None = None
    modality_config: dict[str, Any] = {}


class _Pooling(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Features(msgspec.Struct):
    module_input_name: str = _SENTENCE
    module_output_name: str | None = None


class _Dense(_Features):
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    bias: bool = True


def read_modules(
    folder: Path, head: TaskHead, allows_dense: bool = True
) -> tuple[TaskHead, dict[str, Tensor]]:
    """Return `head` as the folder's files change it, and the tensors of its Dense module.

    `allows_dense` is False for a base model's folder, since only an adapter can bring that layer.
    """
    if not (folder / MODULES).is_file():
        return head, {}
    modules = _find_modules(folder, head)
    head = _with_transformer(replace(head, from_files=True), folder)
    head = _with_model_settings(head, folder)
    if head.kind != "embed":
        return head, {}
    head = _with_pooling(head, modules["Pooling"])
    head = replace(head, normalize="Normalize" in modules)
    if head.normalize:
        _check_features(_read(modules["Normalize"] / "config.json", _Features), "Normalize")
    if "Dense" not in modules:
        return head, {}
    if not allows_dense:
        raise AdapterError(
            f"its {MODULES} lists Dense, which is served only from an adapter's own folder."
        )
    return _with_dense(head, modules["Dense"])


def read_json(path: Path) -> Any:
    """The value in a small file, or an empty object if there is no such file."""
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise AdapterError(f"{path} is larger than the limit of {format_size(MAX_TEXT_BYTES)}.")
        return json.loads(path.read_bytes())  # from bytes, it detects byte order marks and UTF-16
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{path} is not valid JSON: {error}.") from error


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a config file, empty if there is no such file. Other JSON is refused."""
    return _read(path, dict[str, Any])


def _read(path: Path, kind: type[T]) -> T:
    try:
        value = msgspec.convert(read_json(path), kind)
        msgspec.json.encode(value)  # which fails on a lone surrogate, as a reply would
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise AdapterError(f"{path} holds a wrong value: {error}.") from error
    return value


def _find_modules(folder: Path, head: TaskHead) -> dict[str, Path]:
    """Check the chain of modules, and return each one's folder by its class's name."""
    listed = _read(folder / MODULES, list[_Module])
    names = []
    for module in listed:
        name = module.type.rpartition(".")[2]
        if not module.type.startswith("sentence_transformers.") or name not in MODULE_FOLDERS:
            raise AdapterError(
                f"{MODULES} lists {module.type!r:.200}, and only sentence-transformers' "
                f"{', '.join(MODULE_FOLDERS)} are served. {_ELSEWHERE}"
            )
        names.append(name)
    chain = ", ".join(names)
    if head.kind != "embed" and names != ["Transformer"]:
        raise AdapterError(
            f"task_type is that of a classifier, but {MODULES} lists {chain:.200}. If it is an "
            "embedding adapter, set task_type to FEATURE_EXTRACTION."
        )
    if head.kind == "embed" and names not in _CHAINS:
        raise AdapterError(
            f"{MODULES} lists {chain:.200}, but an embedding is served only as Transformer, "
            f"Pooling, at most one Dense, and at most one Normalize, in this order. {_ELSEWHERE}"
        )
    # Only known names are downloaded and uploaded, and no path may lead out of the folder.
    for name, module in zip(names, listed, strict=True):
        if module.path not in MODULE_FOLDERS[name]:
            raise AdapterError(
                f"{MODULES} has {name} in {module.path!r:.200}. Move its files to "
                f"{MODULE_FOLDERS[name][0]!r}, and write that as its path."
            )
    return {name: folder / module.path for name, module in zip(names, listed, strict=True)}


def _with_transformer(head: TaskHead, folder: Path) -> TaskHead:
    path = folder / "sentence_bert_config.json"
    for name, value in read_object(path).items():
        if value and name not in _TRANSFORMER_SETTINGS:
            raise AdapterError(f"{path.name} sets {name!r:.100}, which is not served. {_ELSEWHERE}")
    settings = _read(path, _Transformer)
    task = "feature-extraction" if head.kind == "embed" else "sequence-classification"
    if settings.transformer_task not in (None, task):
        raise AdapterError(
            f"{path.name} has the transformer_task {settings.transformer_task!r:.100}, where "
            f"{task!r} is needed. {_ELSEWHERE}"
        )
    max_tokens = settings.max_seq_length
    if max_tokens is None:  # since version 5.4, the tokenizer keeps it
        length = read_object(folder / "tokenizer_config.json").get("model_max_length")
        if type(length) is int and 0 < length < _NO_LIMIT:
            max_tokens = length
    return replace(head, max_tokens=max_tokens, as_chat="message" in settings.modality_config)


def _with_model_settings(head: TaskHead, folder: Path) -> TaskHead:
    path = folder / "config_sentence_transformers.json"
    settings = _read(path, _ModelSettings)
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    default = settings.default_prompt_name
    if default is not None and default not in prompts:
        raise AdapterError(f"{path.name} has no prompt {default!r:.100}, its default_prompt_name.")
    head = replace(head, prompts=prompts, default_prompt=default)
    if head.kind == "embed":
        similarity = settings.similarity_fn_name or "cosine"
        return replace(head, similarity=similarity, dimensions=settings.truncate_dim)
    if settings.activation_fn:
        return replace(head, activation=_activation(settings.activation_fn, path.name))
    return head


def _with_pooling(head: TaskHead, folder: Path) -> TaskHead:
    path = folder / "config.json"
    fields = read_object(path)
    if not fields:
        raise AdapterError(f"{MODULES} lists Pooling, but {folder.name}/config.json is missing.")
    settings = _read(path, _Pooling)
    modes = settings.pooling_mode
    if modes is None:
        modes = [mode for flag, mode in _MODE_FLAGS.items() if fields.get(flag)] or ["mean"]
    elif isinstance(modes, str):
        modes = [modes]
    if len(modes) != 1 or modes[0] not in get_args(PoolingMode):
        raise AdapterError(
            f"Pooling has the modes {modes!r:.200}, and just one of "
            f"{', '.join(get_args(PoolingMode))} is served. {_ELSEWHERE}"
        )
    return replace(head, pooling=modes[0], pools_prompt=settings.include_prompt)


def _with_dense(head: TaskHead, folder: Path) -> tuple[TaskHead, dict[str, Tensor]]:
    files = [folder / name for name in DENSE_WEIGHTS if (folder / name).is_file()]
    if not files or not (folder / "config.json").is_file():
        raise AdapterError(
            f"{MODULES} lists Dense, but {folder.name} lacks config.json or {DENSE_WEIGHTS[0]}."
        )
    settings = _read(folder / "config.json", _Dense)
    _check_features(settings, "Dense")
    if settings.use_residual:
        raise AdapterError(f"Dense sets use_residual, which is not served. {_ELSEWHERE}")
    activation = _activation(settings.activation_function, "Dense")
    tensors = read_tensors(files[0])
    expected = list(DENSE_KEYS) if settings.bias else ["linear.weight"]
    if tensors.keys() != set(expected) or tensors["linear.weight"].ndim != 2:
        raise AdapterError(f"{files[0]} must hold just a linear layer's {' and '.join(expected)}.")
    head = replace(head, activation=activation, outputs=len(tensors["linear.weight"]))
    return head, {DENSE_KEYS[key]: tensor for key, tensor in tensors.items()}


def _check_features(settings: _Features, module: str) -> None:
    """Refuse a module that reads or writes anything but the pooled vector."""
    for feature in (settings.module_input_name, settings.module_output_name or _SENTENCE):
        if feature != _SENTENCE:
            raise AdapterError(
                f"{module} works on {feature!r:.100}, and only {_SENTENCE} is served. {_ELSEWHERE}"
            )


def _activation(class_path: str, owner: str) -> Activation:
    activation = _ACTIVATIONS.get(class_path.rpartition(".")[2])
    if activation is None or not class_path.startswith("torch.nn."):
        raise AdapterError(
            f"{owner} has the activation {class_path!r:.200}, and only torch's "
            f"{', '.join(_ACTIVATIONS)} are served. {_ELSEWHERE}"
        )
    return activation
