"""`--lora-root`: the folders from which a request may load by path."""

import os
from collections.abc import Iterable
from pathlib import Path

from aiohttp import web

from manylora.adapters.storage.adapter_files import CONFIG, OPTIONAL_FILES, WEIGHTS, head_files
from manylora.adapters.storage.sources import HUB_ID, S3
from manylora.spec.errors import ManyloraError, RequestError

#: The files that loading reads from an adapter's folder. Each could be a link out of the roots.
_ADAPTER_FILES = (CONFIG, *WEIGHTS, *OPTIONAL_FILES)


class LoraRoots:
    """Keeps the paths that clients load adapters from within the operator's folders."""

    def __init__(self, folders: Iterable[str], required_because: str | None = None) -> None:
        """Without folders, every path is allowed, or none if there is a reason to require them.

        The client is told that reason, such as "this server listens beyond loopback".
        """
        # The closing separator keeps the root "/a" from holding "/ab".
        self._roots = tuple(os.path.join(_real_path(folder), "") for folder in folders)
        self._required_because = required_because
        self._confined = bool(required_because or self._roots)
        for root in self._roots:
            if not os.path.isdir(root):
                raise ManyloraError(f"--lora-root {root} is not a folder.")

    def confine(self, source: str) -> str:
        """What to load for a client's `source`: a folder, a hub id or an S3 address.

        A path outside the roots raises the same 403 whether or not it exists.
        """
        if "\0" in source:
            raise RequestError("a path or id holds no null character.")
        if not self._confined or source.startswith(S3):
            return source
        folder = _real_path(source)
        hub_id = HUB_ID.fullmatch(source)
        # "org/name" means a folder only if there is such a folder within a root.
        if hub_id and not (self._is_within(folder) and os.path.exists(folder)):
            # With its revision, the loader cannot mistake the id for a path outside the roots.
            has_revision = bool(hub_id[2])
            with_revision = source if has_revision else f"{source}@main"
            if os.path.lexists(with_revision):  # the loader would take this path before the hub
                raise self._forbidden(source)
            return with_revision
        files = [os.path.join(folder, name) for name in _ADAPTER_FILES]
        if not all(self._is_within(path) for path in (folder, *files)):
            raise self._forbidden(source)
        # Only now may the config be read, which says whether further files will be.
        if not all(
            self._is_within(os.path.join(folder, name)) for name in head_files(Path(folder))
        ):
            raise self._forbidden(source)
        return folder

    def _is_within(self, path: str) -> bool:
        """Whether `path` is within a root once its links are followed."""
        return os.path.join(os.path.realpath(path), "").startswith(self._roots)

    def _forbidden(self, source: str) -> web.HTTPForbidden:
        if self._roots:
            text = f"{source!r:.300} is not within a folder that --lora-root names."
        else:
            text = f"{self._required_because}, so loading by path needs --lora-root."
        return web.HTTPForbidden(text=text)


def _real_path(path: str) -> str:
    """The absolute path without links.

    `..` is resolved before links are, or a client could tell whether an outside path is a link.
    """
    return os.path.realpath(os.path.abspath(os.path.expanduser(path)))
