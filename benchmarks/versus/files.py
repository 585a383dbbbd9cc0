"""The files that both servers read: a folder for each model, and adapters in PEFT's format.

A model's folder has a config and a tokenizer but no weights, since each server makes random ones.
Files that an earlier run has left are used again.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.versus.rows import Model, Row
from manylora.bench.shapes import SHAPES
from manylora.models.registry import read_model
from manylora.spec.model import ModelSpec
from manylora.spec.model.names import ROUTED
from manylora.spec.model.sites import model_sites

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_WEIGHTS = "adapter_model.safetensors"
_NOISE_STD = 0.01
_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")


@dataclass(frozen=True)
class ModelFiles:
    """One model's files, below `root`."""

    root: Path
    spec: ModelSpec

    @classmethod
    def write(cls, work: Path, model: Model) -> "ModelFiles":
        """Write the model's own folder. Adapters follow with `write_adapters`."""
        root = work / model.shape
        if not (root / "model").exists():
            with _appearing_whole(root / "model") as folder:
                (folder / "config.json").write_text(json.dumps(_config(model.shape)))
                _write_tokenizer(folder, SHAPES[model.shape]["vocab_size"])
        return cls(root, read_model(root / "model", model.quantization))

    @property
    def folder(self) -> Path:
        return self.root / "model"

    def adapter(self, name: str) -> Path:
        return self.root / "adapters" / name

    def targets(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each module that adapters change. Experts are left out."""
        return {
            part.module: part.shape
            for roles in model_sites(self.spec).layers
            for site in roles.values()
            for part in site.slices
            if part.module.endswith(PROJECTIONS) and ROUTED not in part.module
        }

    def target_names(self) -> list[str]:
        """Those modules as PEFT's `target_modules` names them."""
        return sorted({path.rpartition(".")[2] for path in self.targets()})

    def adapter_bytes(self, rank: int) -> int:
        return rank * sum(map(sum, self.targets().values())) * torch.bfloat16.itemsize

    def write_adapters(self, row: Row) -> None:
        """Write the adapters that a row draws.

        Those of one rank are hard links to one file, which saves writing 33 GB for `zipf`. Each has
        its own alpha, so they differ, and both servers keep a whole copy of each. Cold adapters,
        whose reading is timed, have files of their own.
        """
        target_names = self.target_names()
        for name, index in row.adapters().items():
            if self.adapter(name).exists():
                continue
            rank = row.workload.rank(index)
            config = {"peft_type": "LORA", "r": rank, "target_modules": target_names}
            with _appearing_whole(self.adapter(name)) as folder:
                if row.cold:
                    config["lora_alpha"] = rank
                    self._write_weights(folder / _WEIGHTS, rank)
                else:
                    config["lora_alpha"] = rank * (1 + index / 1000)
                    os.link(self._shared_weights(rank), folder / _WEIGHTS)
                (folder / "adapter_config.json").write_text(json.dumps(config))

    def _shared_weights(self, rank: int) -> Path:
        shared = self.root / f"rank-{rank}"
        if not shared.exists():
            with _appearing_whole(shared) as folder:
                self._write_weights(folder / _WEIGHTS, rank)
        return shared / _WEIGHTS

    def _write_weights(self, path: Path, rank: int) -> None:
        # A model with a vision tower has its layers one level deeper.
        text_model = "model.language_model." if self.spec.vision else "model."
        tensors = {}
        for module, (outputs, inputs) in self.targets().items():
            key = "base_model.model." + module.replace("model.", text_model, 1)
            tensors[f"{key}.lora_A.weight"] = _noise(rank, inputs)
            tensors[f"{key}.lora_B.weight"] = _noise(outputs, rank)
        save_file(tensors, path)


def _noise(rows: int, columns: int) -> torch.Tensor:
    return torch.empty(rows, columns).normal_(std=_NOISE_STD).bfloat16()


def _config(shape: str) -> dict[str, Any]:
    config = SHAPES[shape] | {"bos_token_id": 1, "eos_token_id": 2}
    quantization = config.get("quantization_config", {})
    if quantization.get("quant_method") == "gptq":
        # Without this list vLLM looks into the weights, finds none, and runs all in bfloat16.
        modules = {"modules_in_block_to_quantize": [list(PROJECTIONS)]}
        config["quantization_config"] = quantization | modules
    if config["model_type"] == "qwen3_5_text":
        return _as_published_qwen3_5(config)
    return config


def _as_published_qwen3_5(text_config: dict[str, Any]) -> dict[str, Any]:
    """vLLM knows Qwen3.5 only with its vision tower. That form has M-RoPE and a float32 state."""
    axes = {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    config = text_config | {"mamba_ssm_dtype": "float32"}
    config["rope_parameters"] = config["rope_parameters"] | axes
    del config["architectures"]
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": config,
        "vision_config": {"out_hidden_size": config["hidden_size"]},
        "tie_word_embeddings": config["tie_word_embeddings"],
    }


def _write_tokenizer(folder: Path, size: int) -> None:
    """A byte-level tokenizer that is only fit for decoding: all but its bytes are whole words."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{number}" for number in range(size - len(tokens))]  # Ġ stands for a space
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    """Yield a draft that then becomes the folder, so that a run that is cut off leaves no half."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    yield draft
    draft.rename(folder)
