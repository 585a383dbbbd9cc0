"""Finds the folder of a model that the user has named, and downloads it if it is a hub id."""

from pathlib import Path
from typing import Any

from manylora.spec.errors import ModelError
from manylora.spec.model import QUANTIZATION_FILES, read_json
from manylora.spec.model.vision import PROCESSOR_FILES

INDEX = "model.safetensors.index.json"  # of a checkpoint in several files
SINGLE = "model.safetensors"
# All that is read of a model besides its weights, as patterns.
_SMALL_FILES = [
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
    # How an embedding model pools, in sentence-transformers' files.
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_*/config.json",
]


def locate(model: str, weights: bool) -> Path:
    """The folder that holds a model. Without `weights`, only its small files are downloaded."""
    folder = find_folder(model, "config.json", weights)
    if (folder / "config.json").is_file():
        return folder
    message = f"{model} has no config.json."
    if (folder / "adapter_config.json").is_file():
        message += " It is an adapter: name its base model, and pass it with --lora."
    raise ModelError(message)


def find_folder(source: str, required: str, weights: bool = False) -> Path:
    """The folder `source`, or else the download of that hub id, which may end in `@revision`.

    A repository without the file `required` is refused before anything else is downloaded.
    That is the config of a model, or of a tokenizer that comes from a repository of its own.
    The safetensors files are downloaded only with `weights`.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if not weights:
        return _download(source, required, _SMALL_FILES)
    # The index names the other weight files. The cache names a download's folder after its commit.
    folder = _download(source, required, [*_SMALL_FILES, INDEX, SINGLE])
    _download(source, required, weight_files(folder), commit=folder.name)
    return folder


def weight_files(folder: Path) -> list[str]:
    """The names of a checkpoint's safetensors files."""
    # An index beside a single file is left over from an earlier save; transformers ignores it too.
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ModelError(f"{folder / INDEX} has no weight_map.")
    return sorted(set(files.values()))


def _download(model: str, required: str, patterns: list[str], commit: str | None = None) -> Path:
    """Fetch the files that match `patterns` into the hub's cache, and return their folder."""
    # These are slow to import, and often not needed.
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class DelayedBar(tqdm):
        """A progress bar that appears after a second, and so not for files that are cached."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1})

    repository, _, revision = model.partition("@")
    try:
        if not commit:
            # Take the commit from a downloaded file: a mirror may list a later one than it holds.
            file = hf_hub_download(repository, required, revision=revision or None)
            commit = Path(file).parent.name
        folder = snapshot_download(
            repository, revision=commit, allow_patterns=patterns, tqdm_class=DelayedBar
        )
        return Path(folder)
    except errors.RemoteEntryNotFoundError as error:
        raise ModelError(f"{model} has no {required}.") from error
    except errors.HFValidationError as error:
        raise ModelError(f"{model} is neither a folder nor a hub id.") from error
    except errors.GatedRepoError as error:
        raise ModelError(f"{model} is gated: accept its terms and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        message = f"{model} is not a folder, and the hub has no such model or keeps it private."
        raise ModelError(message) from error
    except (errors.HfHubHTTPError, OSError) as error:
        raise ModelError(f"{model} is not a folder and cannot be downloaded: {error}") from error
    # The hub's client lets a broken connection through as its HTTP library's error, or with Xet
    # storage as a RuntimeError.
    except (errors.HTTPError, RuntimeError) as error:  # type: ignore[attr-defined]
        raise ModelError(
            f"the download of {model} was cut off: {error}. Check the network and start again; "
            "the files that are complete stay in the cache."
        ) from error
