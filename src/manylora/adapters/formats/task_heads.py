"""Reads the task head of a classifier or an embedding adapter.

A *task head* takes the LM head's place: it reduces the final hidden states to a vector, and may put
that through a linear layer. PEFT saves a classifier's layer beside the LoRA, as the module `score`.
It saves neither the labels nor the pad token, which are fields of the model's config.json.
`sentence_transformers.py` reads the files that describe an embedding.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor

from manylora.adapters.canonical import Adapter
from manylora.adapters.formats.advice import SAVE_AGAIN, BaseAdvice, duplicate_error
from manylora.adapters.formats.tensors import same
from manylora.spec.errors import AdapterError
from manylora.spec.pooling import NO_PAD_TOKEN, Activation, Kind, TaskHead

#: The values of `task_type` that have a task head. adapter_files.py lists them too.
KINDS: dict[str, Kind] = {
    "SEQ_CLS": "classify",
    "TOKEN_CLS": "token_classify",
    "FEATURE_EXTRACTION": "embed",
}
#: The keys under which the tensors of sentence-transformers' Dense module join the adapter's.
DENSE_KEYS = {"linear.weight": "score.weight", "linear.bias": "score.bias"}
MAX_LABEL_CHARS = 1024

# A classifier's linear layer, by transformers' two names for it, behind what trainers wrap it in.
_LAYER_KEY = re.compile(r"(?:(?:base_model|model|module|_orig_mod)\.)*(?:score|classifier)\.(.+)")
_PARAMETER = re.compile(r"(?:modules_to_save\.(?:default\.)?)?(weight|bias)")
_ACTIVATIONS: dict[str | None, Activation] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}


class ClassifierFields(msgspec.Struct):
    """The fields of a model's config.json that bear on a classifier. An adapter's may have them."""

    id2label: dict[str, Annotated[str, msgspec.Meta(max_length=MAX_LABEL_CHARS)]] | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    pad_token_id: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | msgspec.UnsetType | None = (
        msgspec.UNSET
    )


class Layer(NamedTuple):
    """A task head's linear layer, as it was saved."""

    weight: Tensor  # [outputs, hidden]
    bias: Tensor | None


def default_head(task_type: str | None) -> TaskHead | None:
    """The head that a `task_type` implies before any other field or tensor is read."""
    kind = KINDS.get(task_type or "")
    if kind is None:
        return None
    if kind == "embed":
        return TaskHead()
    return TaskHead(kind=kind, activation="softmax", normalize=False)


def with_classifier_fields(head: TaskHead, fields: Mapping[str, Any], where: str) -> TaskHead:
    """Take over those `ClassifierFields` that a config has. `where` names it in errors."""
    if head.kind == "embed":
        return head
    try:
        given = msgspec.convert(fields, ClassifierFields)
        msgspec.json.encode(given)  # which fails on a lone surrogate, as a reply would
    except (msgspec.ValidationError, UnicodeError) as error:
        raise AdapterError(f"{where} holds a wrong value: {error}.") from error
    changes: dict[str, Any] = {}
    if given.id2label:
        numbers = [str(number) for number in range(len(given.id2label))]
        if set(numbers) != given.id2label.keys():
            raise AdapterError(f"the keys of id2label in {where} must count up from 0.")
        changes["labels"] = tuple(given.id2label[number] for number in numbers)
    if given.problem_type:
        changes["activation"] = _ACTIVATIONS.get(given.problem_type, "softmax")
    pad_token = given.pad_token_id
    if "pad_token_id" not in fields and isinstance(fields.get("text_config"), dict):
        pad_token = fields["text_config"].get("pad_token_id", msgspec.UNSET)
    if pad_token is not msgspec.UNSET:
        changes["pad_token"] = pad_token if type(pad_token) is int else NO_PAD_TOKEN
    return msgspec.structs.replace(head, **changes)


def split_off_layer(
    head: TaskHead | None, tensors: Mapping[str, Tensor]
) -> tuple[Layer | None, Mapping[str, Tensor]]:
    """Return the task head's linear layer, if there is one, and all other tensors."""
    matches = {key: found for key in tensors if (found := _LAYER_KEY.fullmatch(key))}
    has_layer = head is not None and (head.kind != "embed" or head.outputs > 0)
    if not has_layer:
        if matches:
            raise AdapterError(
                f"{min(matches)!r:.200} is a classifier's head, but task_type is neither SEQ_CLS "
                "nor TOKEN_CLS. Set it to the task that the adapter was trained for."
            )
        return None, tensors

    keys: dict[str, str] = {}  # by parameter
    for key, found in sorted(matches.items()):
        if found[1].startswith("original_module."):  # a live model keeps the untrained one too
            continue
        parameter = _PARAMETER.fullmatch(found[1])
        if parameter is None:
            raise AdapterError(
                f"{key!r:.200} is not the weight or the bias of one linear layer, and no other "
                "head is served. LoRA on the head would need its random start, which is not saved: "
                "train with the head in modules_to_save, and not in target_modules."
            )
        first = keys.setdefault(parameter[1], key)
        if first != key and not same(tensors[first], tensors[key]):
            raise duplicate_error(first, key)
    if "weight" not in keys:
        raise AdapterError(
            "task_type is that of a classifier, but the file has no score.weight, so its head was "
            'not saved. Train it with modules_to_save=["score"].'
        )
    bias = tensors[keys["bias"]] if "bias" in keys else None
    others = {key: tensor for key, tensor in tensors.items() if key not in matches}
    return Layer(tensors[keys["weight"]], bias), others


def complete_head(
    head: TaskHead, layer: Layer | None, hidden: int, advice: BaseAdvice
) -> tuple[TaskHead, Tensor | None]:
    """Return the head with all that its layer tells, and a float32 copy of the layer's matrix."""
    if layer is None:
        return head, None
    if layer.weight.ndim != 2 or not layer.weight.numel():
        raise AdapterError(f"its head's weight is no matrix. {SAVE_AGAIN}")
    outputs, inputs = layer.weight.shape
    if inputs != hidden:
        raise AdapterError(
            f"its head takes {inputs} inputs, but this model's hidden size is {hidden}. "
            f"{advice.wrong_base()}"
        )
    changes: dict[str, Any] = {"outputs": outputs}
    if layer.bias is not None:
        if layer.bias.shape != (outputs,):
            raise AdapterError(f"its head's bias is not a vector of {outputs} values. {SAVE_AGAIN}")
        changes["bias"] = _finite_copy(layer.bias, "bias").numpy().tobytes()
    if head.kind != "embed":
        if head.labels and len(head.labels) != outputs:
            raise AdapterError(
                f"id2label has {len(head.labels)} labels, but its head has {outputs} outputs. Use "
                "the config that it was trained with, or remove id2label."
            )
        changes["labels"] = head.labels or tuple(f"LABEL_{index}" for index in range(outputs))
        if outputs == 1 and head.activation == "softmax":  # which would always give 1
            changes["activation"] = "sigmoid"
    return msgspec.structs.replace(head, **changes), _finite_copy(layer.weight, "weight")


def with_head(adapter: Adapter, head: TaskHead | None, matrix: Tensor | None) -> Adapter:
    """Add a task head to a sealed adapter, and to its digest.

    An embedding adapter that brings no head of its own holds no more than its LoRA, and keeps the
    digest of that.
    """
    if head is None or head == TaskHead():
        return replace(adapter, task_head=head)
    digest = hashlib.sha256(msgspec.msgpack.encode((adapter.digest, head), order="deterministic"))
    if matrix is not None:
        digest.update(matrix.numpy().data)
    return replace(adapter, digest=digest.hexdigest(), task_head=head, task_matrix=matrix)


def _finite_copy(tensor: Tensor, parameter: str) -> Tensor:
    copy = torch.empty(tensor.shape, dtype=torch.float32).copy_(tensor.detach())
    if not copy.isfinite().all():
        raise AdapterError(
            f"its head's {parameter} holds NaN or infinity. Training has diverged; use an earlier "
            "checkpoint."
        )
    return copy
