"""Finds an adapter's files from its *source*: a folder, a hub id, or an `s3://` prefix."""

import os
import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from manylora.adapters.storage import hub, s3
from manylora.adapters.storage.adapter_files import (
    CONFIG,
    TRAINED_TOWER,
    WEIGHTS,
    no_weights_error,
    trained_tower_error,
)
from manylora.spec.errors import AdapterError, AdapterNotFoundError

S3 = "s3://"
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)  # org/name[@revision]
_TORCHTUNE_WEIGHTS = "adapter_model.pt"


@dataclass(frozen=True)
class AdapterPaths:
    """The two files that every adapter has. Its optional files are in the same folder."""

    config: Path
    weights: Path


def locate(source: str) -> AdapterPaths:
    """Find the files of a folder, or download those of `org/name[@revision]` or `s3://...`."""
    if source.startswith(S3):
        return _from_s3(source)
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return _in_folder(Path(path))
    if os.path.exists(path):
        raise AdapterError(f"{source} is a file; give the folder that holds {CONFIG}.")
    if hub_id := HUB_ID.fullmatch(source):
        repo, revision = hub_id.groups()
        return _in_folder(hub.download(repo, revision))
    raise AdapterNotFoundError(
        f"{source!r:.300} is neither a folder nor a hub id (org/name or org/name@revision)."
    )


def pin(source: str) -> str:
    """Return a source for the same files, even if a branch, a link or the working directory moves.

    The registry keeps the result, so that it can read the adapter again later. A hub id's files
    are downloaded. An `s3://` prefix comes back unchanged, and so does what is no source at all,
    which `locate` refuses.
    """
    path = os.path.expanduser(source)
    if os.path.exists(path):
        return os.path.realpath(path)
    if hub_id := HUB_ID.fullmatch(source):
        repo, revision = hub_id.groups()
        commit = hub.download(repo, revision).name
        return f"{repo}@{commit}"
    return source


def _in_folder(folder: Path) -> AdapterPaths:
    try:
        weights = [folder / name for name in WEIGHTS if (folder / name).is_file()]
        if not weights and (folder / _TORCHTUNE_WEIGHTS).is_file():
            raise _torchtune_error(folder)
        if not (folder / CONFIG).is_file():
            raise _no_config_error(folder)
        if (folder / TRAINED_TOWER).is_file():
            raise trained_tower_error(str(folder))
    except OSError as error:
        raise AdapterError(f"cannot read {folder}: {error}") from error
    if not weights:
        raise no_weights_error(str(folder), "If it is still being written, load it again later.")
    return AdapterPaths(folder / CONFIG, weights[0])


def _no_config_error(folder: Path) -> AdapterNotFoundError:
    subfolders = sorted(config.parent.name for config in folder.glob(f"*/{CONFIG}"))
    if subfolders:
        advice = f"Give one of its subfolders ({', '.join(subfolders[:5])})."
    else:
        advice = "Give the folder in which the trainer saved the adapter."
    return AdapterNotFoundError(f"{folder} has no {CONFIG}. {advice}")


def _torchtune_error(folder: Path) -> AdapterError:
    return AdapterError(
        f"{folder} has only {_TORCHTUNE_WEIGHTS}, torchtune's internal format, whose q_proj "
        "and k_proj may have their rows in another order. Its FullModelHFCheckpointer also writes "
        "PEFT's files, except for Phi and Llama 3.2 Vision. Otherwise, serve the merged model "
        "that torchtune saves with save_adapter_weights_only=False."
    )


def _from_s3(url: str) -> AdapterPaths:
    """Copy the files to a temporary folder, which is deleted when the result is dropped."""
    folder = Path(tempfile.mkdtemp(prefix="manylora-s3-"))
    try:
        s3.download(url, folder)
        paths = _in_folder(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(paths, shutil.rmtree, folder, ignore_errors=True)
    return paths
