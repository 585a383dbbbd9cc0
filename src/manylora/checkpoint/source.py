"""From what the user typed to a folder."""

from pathlib import Path
from typing import Any

from manylora.spec.errors import ModelError
from manylora.spec.model import QUANTIZATION_FILES, read_json
from manylora.spec.vision import PROCESSOR_FILES

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_TEXT_FILES = [
    "config.json",
    *QUANTIZATION_FILES,
    *PROCESSOR_FILES,
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*",
]


def locate(model: str, weights: bool) -> Path:
    """The folder that holds a model."""
    folder = find_folder(model, "config.json", weights)
    if not (folder / "config.json").is_file():
        adapter = (folder / "adapter_config.json").is_file()
        hint = " It is an adapter: name its base model, and pass it with --lora." * adapter
        raise ModelError(f"{model} has no config.json.{hint}")
    return folder


def find_folder(source: str, first: str, weights: bool = False) -> Path:
    """A hub id, with or without `@revision`, is downloaded. It must have the file `first`."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        folder = _download(source, first, [*_TEXT_FILES, *([INDEX, SINGLE] if weights else [])])
        if weights:
            _download(source, first, weight_files(folder), commit=folder.name)
    return folder


def weight_files(folder: Path) -> list[str]:
    # An index beside a single file is left over from an earlier save; transformers ignores it too.
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelError(f"{folder / INDEX} has no weight_map.")
    return sorted(set(files.values()))


def _download(model: str, first: str, files: list[str], commit: str | None = None) -> Path:
    # These are slow to import, and often not needed.
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Patient(tqdm):
        """No bar for files that are cached already."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})

    repository, _, revision = model.partition("@")
    try:
        # The commit that a file comes from: a mirror may describe a later one than it holds.
        if not commit:
            commit = Path(hf_hub_download(repository, first, revision=revision or None)).parent.name
        return Path(
            snapshot_download(repository, revision=commit, allow_patterns=files, tqdm_class=Patient)
        )
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{model} has no {first}.") from error
    except errors.HFValidationError as error:
        raise ModelError(f"{model} is neither a folder nor a hub id.") from error
    except errors.GatedRepoError as error:
        raise ModelError(f"{model} is gated: accept its terms and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        message = f"{model} is not a folder, and the hub has no such model or keeps it private."
        raise ModelError(message) from error
    except (errors.HfHubHTTPError, OSError) as error:
        raise ModelError(f"{model} is not a folder and cannot be downloaded: {error}") from error
