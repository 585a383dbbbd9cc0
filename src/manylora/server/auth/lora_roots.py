"""`--lora-root`: the folders from which a request may load by path."""

import os
from collections.abc import Iterable

from aiohttp import web

from manylora.adapters.storage.adapter_files import CONFIG, NEW_EMBEDDINGS, TEXT_FILES, WEIGHTS
from manylora.adapters.storage.sources import HUB_ID, S3
from manylora.spec.errors import ManyloraError, RequestError

_READ = (CONFIG, NEW_EMBEDDINGS, *WEIGHTS, *TEXT_FILES)


class LoraRoots:
    def __init__(self, folders: Iterable[str], required: bool) -> None:
        """Without folders, every path is allowed, or none if they are `required`."""
        self._roots = [os.path.join(_real(folder), "") for folder in folders]
        self._confined = required or bool(self._roots)
        for root in self._roots:
            if not os.path.isdir(root):
                raise ManyloraError(f"--lora-root {root} is not a folder.")

    def confine(self, source: str) -> str:
        """What to load for a request's `source`. No answer depends on files outside the roots."""
        if "\0" in source:
            raise RequestError("a path or id holds no null character.")
        if not self._confined or source.startswith(S3):
            return source
        folder, hub = _real(source), HUB_ID.fullmatch(source)
        if hub and not (self._holds(folder) and os.path.exists(folder)):
            # With its revision, an id is not mistaken for a folder in the working directory.
            if not os.path.lexists(revised := source if hub[2] else f"{source}@main"):
                return revised
        elif all(self._holds(os.path.join(folder, name)) for name in ("", *_READ)):
            return folder
        raise web.HTTPForbidden(
            text=f"{source!r:.300} is not within a folder that --lora-root names."
            if self._roots
            else "this server listens beyond loopback, so loading by path needs --lora-root."
        )

    def _holds(self, path: str) -> bool:
        return os.path.join(os.path.realpath(path), "").startswith(tuple(self._roots))


def _real(path: str) -> str:
    """`..` goes before links are followed, or it could tell whether something outside is a link."""
    return os.path.realpath(os.path.abspath(os.path.expanduser(path)))
