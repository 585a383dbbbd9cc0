"""An adapter's tensors by their roles, each handed out only in the shape that the model needs."""

from collections.abc import Mapping

from torch import Tensor

from manylora.adapters.canonical import Lora
from manylora.adapters.formats.config import MERGE, Config
from manylora.adapters.formats.experts import are_turned, gather, unstack, without_idle_rows
from manylora.adapters.formats.keys import ENDS, assign_roles, describe, is_stack, shape_of
from manylora.adapters.formats.tensors import FLOATS, SAVE_AGAIN, is_dense, wrong_type
from manylora.spec.errors import AdapterError
from manylora.spec.model import ModelSpec
from manylora.spec.names import ROUTED
from manylora.spec.sites import EMBEDDING, HEAD, model_sites


class Saved:
    """Making one needs only the base's config."""

    def __init__(self, config: Config, tensors: Mapping[str, Tensor], model: ModelSpec) -> None:
        for key, tensor in tensors.items():
            if not isinstance(key, str) or not is_dense(tensor):
                raise AdapterError(f"{key!r:.200} is not a named, dense tensor. {SAVE_AGAIN}")
            if tensor.dtype not in FLOATS.values():
                raise wrong_type(key, str(tensor.dtype))
        self.config, self.model, self._tensors = config, model, tensors
        self.sites = model_sites(model)
        self.roles = assign_roles(tensors, self.sites, model, config)
        self.vocab = self._vocab()

    def shape(self, path: str) -> tuple[int, int]:
        """A module's outputs and inputs, with this adapter's vocabulary."""
        if path in ENDS:
            shape = self.vocab, self.model.hidden
            return shape if path == HEAD else shape[::-1]
        return shape_of(path, self.sites, self.model) or self.sites.modules[path]

    def tensor(self, key: str, *shape: int) -> Tensor:
        if (tensor := self._tensors[key]).shape != shape:
            raise AdapterError(
                f"{key!r:.200} is {_size(tensor)}, where {' x '.join(map(str, shape))} is needed. "
                f"{self.config.base_advice}"
            )
        return tensor.detach().cpu()

    def matrix(self, key: str) -> Tensor:
        """On the device that it came on."""
        tensor = self._tensors[key]
        if tensor.ndim != 2 or not tensor.numel():
            raise AdapterError(
                f"{key!r:.200} has the shape {list(tensor.shape)}, and is no matrix. {SAVE_AGAIN}"
            )
        return tensor

    def loras(self) -> dict[str, Lora]:
        """By the paths of `Sites.modules`."""
        roles, count = self.roles, self.model.experts.count if self.model.experts else 0
        settings = self.config.ranks_and_scales([roles.spelled[path] for path in roles.a])
        stacks = {
            path: (self.matrix(key).shape[1], self.shape(path))
            for path, key in roles.a.items()
            if is_stack(path)
        }
        turned = are_turned(stacks, self.config)
        modules: dict[str, Lora] = {}
        single: dict[str, Lora] = {}
        routed: dict[str, Lora] = {}
        for path, key in roles.a.items():
            a, b, shape = self.matrix(key), self.matrix(roles.b[path]), self.shape(path)
            rank, scale = settings[roles.spelled[path]]
            if path in stacks:
                self._check_factors(path, a, b, shape[::-1] if turned else shape, rank, count)
                routed.update(unstack(path, Lora(a, b.T, scale), count, turned))
            else:
                self._check_factors(path, a, b, shape, rank)
                (single if ROUTED in path else modules)[path] = Lora(a, b.T, scale)
        for path, lora in gather(single, count):
            if routed.setdefault(path, lora) is not lora:
                raise AdapterError(f"{describe(path)} is saved both stacked and apart. Keep one.")
        # An adapter that was never trained changes nothing, but has to hold something.
        return modules | without_idle_rows(routed) or dict([routed.popitem()])

    def _check_factors(
        self, path: str, a: Tensor, b: Tensor, shape: tuple[int, int], rank: int, experts: int = 1
    ) -> None:
        (outputs, inputs), module = shape, path.rpartition(".")[2]
        if a.shape[1] != inputs:
            raise AdapterError(
                f"{describe(path, 'lora_A')} is {_size(a)}, but this model's {module} takes "
                f"{inputs} inputs. {self.config.base_advice}"
            )
        if len(b) != outputs:
            raise AdapterError(
                f"{describe(path, 'lora_B')} is {_size(b)}, but this model's {module} gives "
                f"{outputs} outputs. {self.config.base_advice}"
            )
        # The scale depends on the rank, so a config that disagrees leaves it unknown.
        if not len(a) == b.shape[1] == rank * experts:
            each = f" for each of {experts} experts" * (experts > 1)
            raise AdapterError(
                f"{describe(path, 'lora_A')} is {_size(a)} and its lora_B is {_size(b)}, but the "
                f"config gives it rank {rank}{each}. Use the config that was saved with these "
                "weights."
            )

    def _vocab(self) -> int:
        """No field records a resized vocabulary; only the shapes do."""
        roles, known = self.roles, self.model.vocab
        sizes = {key: known + len(self.matrix(key)) for key in roles.added.values()}
        for (path, _), key in (*roles.base.items(), *roles.own.items()):
            if path in ENDS:
                sizes[key] = len(self.matrix(key))
        for factor, axis in ((roles.a.get(EMBEDDING), 1), (roles.b.get(HEAD), 0)):
            if factor:
                sizes[factor] = self.matrix(factor).shape[axis]
        last = max((i for path in ENDS for i in self.config.token_indices(path)), default=0)
        vocab = max(sizes.values(), default=max(known, last + 1))
        if odd := [key for key, size in sizes.items() if size != vocab]:
            raise AdapterError(
                f"{odd[0]!r:.200} is for a vocabulary of {sizes[odd[0]]} tokens, and "
                f"{max(sizes, key=sizes.__getitem__)!r:.200} for one of {vocab}. {SAVE_AGAIN}"
            )
        if last >= vocab:
            raise AdapterError(
                f"trainable_token_indices has {last}, but the vocabulary has {vocab} tokens. "
                "Use the config that was saved with these weights."
            )
        if vocab > self.sites.vocab:
            raise AdapterError(
                f"the adapter has a vocabulary of {vocab} tokens, but this model has {known} and "
                f"room for {self.sites.vocab - known} more. If it was trained on this model: "
                f"{MERGE} If not: {self.config.base_advice}"
            )
        return vocab


def _size(tensor: Tensor) -> str:
    return " x ".join(map(str, tensor.shape)) or "a number"
