"""The base model as the front sees it: its files, and what its publisher says about generating."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from manylora.adapters.canonical import Adapter
from manylora.adapters.formats.config import parse_config
from manylora.adapters.formats.peft import BaseWeight, convert, read_adapter
from manylora.checkpoint.files import Checkpoint
from manylora.checkpoint.source import locate
from manylora.runner.placement import Placement
from manylora.spec.errors import ModelError, RequestError
from manylora.spec.model import read_json, read_model
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings
from manylora.spec.sites import model_sites

logger = logging.getLogger("manylora")
_SAMPLING_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class Base:
    """Every call blocks. Making one reads only the small files, and refuses what cannot run."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_weights = False
        self.folder = locate(settings.model, weights=False).absolute()
        self.spec = read_model(self.folder, settings.quantization)
        model_sites(self.spec, settings.shard())  # these two refuse before weights download
        placement = Placement.of(settings)
        if placement.device_warning:
            logger.warning("%s", placement.device_warning)
        path = self.folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        #: Fields of `Sampling`, for the dialects that start from the publisher's values.
        self.sampling = _sampling(generation, path)
        self.end_tokens = self._end_tokens(generation, path)

    def fetch_weights(self) -> None:
        if self._settings.load_format != "dummy":
            self.folder = locate(self._settings.model, weights=True).absolute()
            self._has_weights = True

    def read_adapter(self, source: str, dtype: str) -> Adapter:
        return read_adapter(source, self.spec, dtype, self._weights(), self._settings.model)

    def convert_adapter(
        self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], dtype: str
    ) -> Adapter:
        """From PEFT's config and a state dict on any device, which it copies."""
        return convert(
            parse_config(config),
            tensors,
            self.spec,
            dtype,
            self._weights(),
            base_name=self._settings.model,
        )

    def _weights(self) -> BaseWeight:
        """For one adapter: the files are opened only if it needs them, and closed after it."""
        opened = cache(lambda: Checkpoint(self.folder, self.spec.quantization))
        return lambda path, kind: opened().module_weight(path, kind) if self._has_weights else None

    def _end_tokens(self, generation: dict[str, Any], path: Path) -> set[int]:
        if (ends := generation.get("eos_token_id")) is None:
            path = self.folder / "config.json"
            config = read_json(path)
            ends = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
        if any(type(token) is not int for token in ends):
            raise ModelError(f"{path}: eos_token_id must be a token id or a list of them.")
        return set(ends)


def _sampling(generation: dict[str, Any], path: Path) -> dict[str, Any]:
    fields = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    try:
        Sampling(**fields)
    except RequestError as error:
        raise ModelError(f"{path}: {error}") from error
    return fields
