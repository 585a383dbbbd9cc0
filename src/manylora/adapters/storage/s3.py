"""Copy an adapter's files from an `s3://` prefix."""

from pathlib import Path
from typing import Any

from manylora.adapters.storage.blobs import writing
from manylora.adapters.storage.sources import (
    CONFIG,
    NEW_EMBEDDINGS,
    S3,
    TEMPLATES,
    TEXT_FILES,
    WEIGHTS,
    check_size,
)
from manylora.spec.errors import AdapterError, AdapterNotFoundError

_CHUNK = 32 * 2**20


def download(url: str, folder: Path) -> None:
    """The endpoint and the credentials come from AWS's usual variables and files."""
    try:
        from s3fs import S3FileSystem
    except ImportError as error:
        raise AdapterError(f"to read {S3}, run `pip install 'manylora[s3]'`.") from error
    prefix = url.removeprefix(S3).strip("/")
    if not prefix:
        raise AdapterNotFoundError(f"{url} names no bucket.")
    try:
        bucket = S3FileSystem(skip_instance_cache=True)  # a kept one lists stale files
        found = bucket.ls(prefix, detail=True)
        if any(each["name"] == f"{prefix}/{TEMPLATES}" for each in found):
            found = [*found, *bucket.ls(f"{prefix}/{TEMPLATES}", detail=True)]
        listed = (each for each in found if each["type"] == "file")
        sizes = {each["name"].removeprefix(f"{prefix}/"): each["size"] for each in listed}
        if CONFIG not in sizes:
            raise FileNotFoundError
        if not (weights := [name for name in WEIGHTS if name in sizes]):
            raise AdapterError(f"{url} has {CONFIG} but neither {' nor '.join(WEIGHTS)}.")
        names = [
            name for name in (CONFIG, weights[0], NEW_EMBEDDINGS, *TEXT_FILES) if name in sizes
        ]
        check_size(url, sum(sizes[name] for name in names))
        for name in names:
            _copy(bucket, f"{prefix}/{name}", folder / name)
    except AdapterError:
        raise
    except FileNotFoundError as error:
        raise AdapterNotFoundError(f"{url} has no {CONFIG}.") from error
    except Exception as error:  # botocore's errors share no base with s3fs's
        raise AdapterError(f"cannot download {url}: {error}") from error


def _copy(bucket: Any, key: str, target: Path) -> None:
    if target.parent.name == TEMPLATES:  # never the draft itself: its absence ends a download
        with writing():
            target.parent.mkdir(exist_ok=True)
    # s3fs asks for each range of the version that it opened, so two cannot get mixed.
    with bucket.open(key, "rb", cache_type="none") as remote:
        while True:
            chunk = remote.read(_CHUNK)
            with writing(), target.open("ab") as file:
                file.write(chunk)
            if not chunk:
                return
