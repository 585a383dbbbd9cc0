"""The other side of the comparison: transformers and PEFT score the engine's samples.

The model is loaded anew for each adapter and dtype, because PEFT may change a base model's weights
for good, as with PiSSA or trained biases. Only one copy is in memory at a time.
"""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manylora.adapters.formats.peft import read_files
from manylora.adapters.formats.saved import SavedAdapter
from manylora.adapters.storage.adapter_files import NEW_EMBEDDINGS
from manylora.adapters.storage.sources import locate
from manylora.frontend.base_model import Base
from manylora.runner.placement import Placement
from manylora.spec.errors import AdapterError, ModelError
from manylora.spec.resources import available_memory
from manylora.spec.settings import Settings
from manylora.transformers_impl.quiet import quiet_libraries
from manylora.verify.comparison import Comparison
from manylora.verify.loading import Memory, load_adapter, load_base, raising_as
from manylora.verify.nesting import is_of_multimodal_class, rename_decoder
from manylora.verify.rounding import Fp8Cache, round_projections
from manylora.verify.samples import Sample

_WEIGHTS_SHARE = 0.8  # of a device's free memory; the rest is for activations and the adapter


class Reference:
    """transformers and PEFT. They run on the engine's devices, so it must have ended first."""

    def __init__(self, base: Base, settings: Settings, dtype: str) -> None:
        """`dtype` is the one that the engine ran in."""
        self._base = base
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._has_fp8_cache = settings.kv_cache_dtype == "fp8"
        devices = [
            Placement.of(settings, replica, rank).device
            for replica in range(settings.replicas)
            for rank in range(settings.tp)
        ]
        self._gpus = sorted({device.index for device in devices if device.type == "cuda"})

    @quiet_libraries()
    def compare(self, samples: Sequence[Sample], source: str | None) -> Comparison:
        """Judge the samples of the adapter from `source`, or with None those of the base model.

        The float32 scores count as exact. A second run, rounded as the engine rounds, shows how
        much error rounding alone explains.
        """
        exact, without_adapter = self._run(samples, source, as_engine=False)
        rounded = exact
        if self._dtype != torch.float32 or self._has_fp8_cache or self._base.spec.quantization:
            rounded, _ = self._run(samples, source, as_engine=True)
        # A traced model's spec does not say whether its code routes tokens.
        has_router = self._base.spec.experts is not None or self._base.spec.traced is not None
        return Comparison.of(samples, exact, rounded, without_adapter, has_router)

    def _run(
        self, samples: Sequence[Sample], source: str | None, as_engine: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Score in float32, or if `as_engine` in the engine's dtype and with its FP8 rounding.

        The second result is the score without the adapter, if there is one and the run is exact.
        """
        memory = self._free_memory()
        fp8_cache = as_engine and self._has_fp8_cache
        dtype = self._dtype if as_engine else torch.float32
        spec = self._base.spec
        if source is None:
            model = self._load_base(dtype, memory, as_engine, spec.vocab, needs_tower=False)
            with raising_as(ModelError, "transformers cannot run it"):
                return _score(model, samples, fp8_cache), None

        paths = locate(source)  # for s3://, the files last as long as this object
        folder = paths.config.parent
        if (folder / NEW_EMBEDDINGS).exists():
            raise AdapterError(f"PEFT would ignore its {NEW_EMBEDDINGS}.")
        config, tensors, _ = read_files(source)
        saved = SavedAdapter(config, tensors, spec)
        multimodal = is_of_multimodal_class(tensors, spec.names)
        model = self._load_base(dtype, memory, as_engine, saved.vocab, needs_tower=multimodal)
        with raising_as(ModelError, "transformers cannot run its base"):
            without_adapter = None if as_engine else _score(model, samples, fp8_cache)
        rename_decoder(model, nested=multimodal)
        adapted = load_adapter(model, folder, memory, set(saved.roles.unused))
        with raising_as(AdapterError, "PEFT cannot run it"):
            return _score(adapted, samples, fp8_cache), without_adapter

    def _load_base(
        self, dtype: torch.dtype, memory: Memory, as_engine: bool, vocab: int, needs_tower: bool
    ) -> Any:
        """Load the model in the class and with the vocabulary that an adapter was trained on."""
        spec = self._base.spec
        model = load_base(self._base.folder, spec, dtype, memory, needs_tower)
        if vocab != spec.vocab:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        if as_engine:
            # Only on a GPU does the engine multiply in FP8, and so round a product's inputs too.
            round_projections(model, spec, rounds_inputs=bool(self._gpus))
        return model

    def _free_memory(self) -> Memory:
        """Drop the last model, and return what the next may take."""
        gc.collect()
        if not self._gpus:
            return {}
        torch.cuda.empty_cache()
        free: dict[int | str, int] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in self._gpus}
        free["cpu"] = available_memory()
        return {device: int(size * _WEIGHTS_SHARE) for device, size in free.items()}


@torch.no_grad()
def _score(model: Any, samples: Sequence[Sample], fp8_cache: bool) -> Tensor:
    """The log-probability of each sample's tokens from the second on, joined: [tokens]."""
    scores = []
    for sample in samples:
        ids = torch.tensor([sample.tokens], device=model.device)
        if fp8_cache:
            output = model(input_ids=ids, past_key_values=Fp8Cache(config=model.config))
        else:
            output = model(input_ids=ids, use_cache=False)
        logprobs = output.logits[0, :-1].float().log_softmax(1)  # [tokens, vocabulary]
        scores.append(logprobs.gather(1, ids[0, 1:, None].to(logprobs.device))[:, 0].cpu())
    return torch.cat(scores)
