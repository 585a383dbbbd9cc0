"""The base model as the frontend's process sees it: its files and configs, but no loaded weights.

Adapters are checked and converted against it before they go to the engine.
"""

import logging
import threading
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
from manylora.frontend.pooling.base_head import read_base_head
from manylora.runner.model_impl import read_spec
from manylora.runner.placement import Placement
from manylora.runner.sizing import choose_dtype
from manylora.spec.errors import ModelError, RequestError
from manylora.spec.model import read_json
from manylora.spec.model.sites import model_sites
from manylora.spec.sampling import Sampling
from manylora.spec.settings import Settings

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
    """A base model on disk. Every call blocks.

    Making one downloads and reads only the small files, and refuses a model that cannot run with
    these settings. `fetch_weights` downloads the rest.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_weights = False
        self._fetching = threading.Lock()
        self.folder = locate(settings.model, weights=False).absolute()
        self.spec = read_spec(settings, self.folder)
        # The engine does these two again. Here they refuse a bad --tp or --device early.
        model_sites(self.spec, settings.shard())
        placement = Placement.of(settings)
        if placement.device_warning:
            logger.warning("%s", placement.device_warning)
        self._device = placement.device
        path = self.folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        #: Fields of `Sampling` from generation_config.json, which some routes take as defaults.
        self.sampling = _sampling_defaults(generation, path)
        self.end_tokens = self._end_tokens(generation, path)
        self.head = read_base_head(self.folder, self.spec)  # how it embeds

    def fetch_weights(self) -> None:
        """Download the weights, or wait for the thread that does. Dummy weights have no files."""
        with self._fetching:
            if not self._has_weights and self._settings.load_format != "dummy":
                self.folder = locate(self._settings.model, weights=True).absolute()
                self._has_weights = True

    def engine_dtype(self) -> str:
        """The dtype that the engine will choose, for reading adapters while it still starts."""
        if self._settings.dtype != "auto":
            return self._settings.dtype
        return str(choose_dtype("auto", self.spec, self._device)).removeprefix("torch.")

    def read_adapter(self, source: str, dtype: str) -> Adapter:
        """Read an adapter's files into the form that the engine takes."""
        return read_adapter(source, self.spec, dtype, self._weight_reader(), self._settings.model)

    def convert_adapter(
        self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], dtype: str
    ) -> Adapter:
        """Make an adapter from PEFT's config and a state dict on any device, which it copies."""
        return convert(
            parse_config(config),
            tensors,
            self.spec,
            dtype,
            self._weight_reader(),
            base_name=self._settings.model,
        )

    def _weight_reader(self) -> BaseWeight:
        """Make the function with which one adapter, such as a DoRA, reads base weights.

        The checkpoint is opened on first use, and closed when the function is dropped. With dummy
        weights, the function returns None.
        """
        opened = cache(lambda: Checkpoint.of(self.spec, self.folder))

        def read_weight(path: str, kind: str) -> Tensor | None:
            self.fetch_weights()  # an adapter given at launch is read during the download
            return opened().module_weight(path, kind) if self._has_weights else None

        return read_weight

    def _end_tokens(self, generation: dict[str, Any], path: Path) -> set[int]:
        """The ids that end an answer: from generation_config.json, else from config.json."""
        ends = generation.get("eos_token_id")
        if ends is None:
            path = self.folder / "config.json"
            config = read_json(path)
            text_config = config.get("text_config") or {}
            ends = config.get("eos_token_id", text_config.get("eos_token_id"))
        if ends is None:
            return set()
        if not isinstance(ends, list):
            ends = [ends]
        if any(type(token) is not int for token in ends):
            raise ModelError(f"{path}: eos_token_id must be a token id or a list of them.")
        return set(ends)


def _sampling_defaults(generation: dict[str, Any], path: Path) -> dict[str, Any]:
    """The fields of `Sampling` that generation_config.json sets, checked. `path` is that file."""
    fields = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    try:
        Sampling(**fields)
    except RequestError as error:
        raise ModelError(f"{path}: {error}") from error
    return fields
