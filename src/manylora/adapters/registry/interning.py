"""Keeps one copy in memory of the tokenizer and template files that many adapters have alike."""

import hashlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakValueDictionary


@dataclass
class _SharedFile:
    """A box around a file's content, because `bytes` cannot be referred to weakly."""

    content: bytes


class _SharedFileSet(dict[str, bytes]):
    """Contents by file name. It keeps their boxes alive for as long as it lives itself."""

    boxes: list[_SharedFile]


class TextFileInterner:
    """Holds files weakly, so each is freed with the last adapter that has it. Thread-safe."""

    def __init__(self) -> None:
        self._files: WeakValueDictionary[bytes, _SharedFile] = WeakValueDictionary()  # by hash
        self._sets: WeakValueDictionary[object, _SharedFileSet] = WeakValueDictionary()
        self._lock = threading.Lock()

    def intern(self, files: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """An equal mapping. Equal files are one object, and so are equal sets of files."""
        hashes = {name: hashlib.sha256(files[name]).digest() for name in sorted(files)}
        shared = _SharedFileSet()
        shared.boxes = []
        with self._lock:
            for name, content in files.items():
                box = self._files.setdefault(hashes[name], _SharedFile(content))
                shared[name] = box.content
                shared.boxes.append(box)
            return self._sets.setdefault(tuple(hashes.items()), shared)
