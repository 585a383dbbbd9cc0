"""Copies an adapter's files from an `s3://` prefix."""

from pathlib import Path
from typing import Any

from manylora.adapters.storage.adapter_files import (
    CONFIG,
    HEAD_FILES,
    OPTIONAL_FILES,
    TRAINED_TOWER,
    WEIGHTS,
    check_size,
    head_files,
    no_weights_error,
    trained_tower_error,
)
from manylora.adapters.storage.blobs import writing
from manylora.spec.errors import AdapterError, AdapterNotFoundError

_CHUNK_BYTES = 32 * 2**20
_SUBFOLDERS = {name.partition("/")[0] for name in (*OPTIONAL_FILES, *HEAD_FILES) if "/" in name}


def download(url: str, folder: Path) -> None:
    """Copy the files that are read into `folder`. Deleting that folder cancels the download.

    The endpoint and the credentials come from AWS's usual variables and files.
    """
    try:
        from s3fs import S3FileSystem
    except ImportError as error:
        raise AdapterError("to read s3://, run `pip install 'manylora[s3]'`.") from error
    prefix = url.partition("://")[2].strip("/")
    if not prefix:
        raise AdapterNotFoundError(f"{url} names no bucket.")
    try:
        filesystem = S3FileSystem(skip_instance_cache=True)  # a cached one lists stale files
        sizes = _list_sizes(filesystem, prefix)
        for name in _choose_files(url, sizes):
            _copy(filesystem, prefix, name, folder)
        # A classifier or an embedding has further files for its head. The config that was just
        # copied says whether this adapter is one.
        of_head = [name for name in head_files(folder) if name in sizes]
        check_size(url, sum(sizes[name] for name in of_head))
        for name in of_head:
            _copy(filesystem, prefix, name, folder)
    except AdapterError:
        raise
    except FileNotFoundError as error:
        raise AdapterNotFoundError(f"{url} has no {CONFIG}.") from error
    except Exception as error:  # botocore's errors share no base class with s3fs's
        raise AdapterError(f"cannot download {url}: {error}") from error


def _list_sizes(filesystem: Any, prefix: str) -> dict[str, int]:
    """The size of each file under the prefix and its known subfolders, by relative name."""
    entries = list(filesystem.ls(prefix, detail=True))
    for path in [entry["name"] for entry in entries]:
        if path.removeprefix(f"{prefix}/") in _SUBFOLDERS:
            entries += filesystem.ls(path, detail=True)
    files = [entry for entry in entries if entry["type"] == "file"]
    return {file["name"].removeprefix(f"{prefix}/"): file["size"] for file in files}


def _choose_files(url: str, sizes: dict[str, int]) -> list[str]:
    """Return the files to copy: the config, one file of weights, and the optional ones that exist.

    An adapter that comes with a fully trained vision tower is refused, as it cannot be served.
    """
    if CONFIG not in sizes:
        raise AdapterNotFoundError(f"{url} has no {CONFIG}.")
    if TRAINED_TOWER in sizes:
        raise trained_tower_error(url)
    weights = [name for name in WEIGHTS if name in sizes]
    if not weights:
        raise no_weights_error(url)
    names = [name for name in (CONFIG, weights[0], *OPTIONAL_FILES) if name in sizes]
    check_size(url, sum(sizes[name] for name in names))
    return names


def _copy(filesystem: Any, prefix: str, name: str, folder: Path) -> None:
    target = folder / name
    # Only a subfolder is ever created. The destination itself is not, and the target is opened
    # anew for each chunk, so that the copy fails soon after the destination has been deleted.
    if target.parent != folder:
        with writing():
            target.parent.mkdir(exist_ok=True)
    # s3fs asks for each range of the version that it opened, so two versions cannot get mixed.
    with filesystem.open(f"{prefix}/{name}", "rb", cache_type="none") as remote:
        while True:
            chunk = remote.read(_CHUNK_BYTES)
            with writing(), target.open("ab") as file:
                file.write(chunk)
            if not chunk:
                return
