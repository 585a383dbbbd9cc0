"""Downloads an adapter from the Hugging Face Hub into the hub's cache.

That cache is shared with other programs, each of which fetches only the files that it needs: PEFT
takes the config and the weights, and leaves the tokenizer. So a file that is not in the cache may
still be in the repository. `huggingface_hub` records each file that the hub reported as absent,
and a cached commit is complete once every file that we read is either there or recorded as absent.
"""

import logging
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from manylora.adapters.storage.adapter_files import (
    CONFIG,
    OPTIONAL_FILES,
    TRAINED_TOWER,
    WEIGHTS,
    check_size,
    head_files,
    no_weights_error,
    trained_tower_error,
)
from manylora.spec.errors import AdapterError, AdapterNotFoundError

logger = logging.getLogger("manylora")


def download(repo: str, revision: str | None) -> Path:
    """Return the adapter's folder in the cache, which is named after its commit."""
    try:
        folder = Path(hf_hub_download(repo, CONFIG, revision=revision)).parent
        _Snapshot(repo, folder).complete()
    except AdapterError:
        raise
    except errors.GatedRepoError as error:
        raise AdapterError(
            f"the hub repository {repo} is gated. Ask for access, and set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise AdapterNotFoundError(
            f"{repo} is neither a folder nor a hub repository. If it is private, set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise AdapterNotFoundError(
            f"the hub repository {repo} has no branch, tag or commit {revision!r}."
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise AdapterNotFoundError(
            f"{repo} is no folder, and the hub has no {CONFIG} under that name."
        ) from error
    except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
        raise AdapterError(
            f"{repo} is no folder, and cannot be downloaded from the hub: "
            f"{error.__cause__ or error}"
        ) from error
    return folder


class _Snapshot:
    """One commit's folder in the cache. Files are fetched by commit, since a branch can move."""

    def __init__(self, repo: str, folder: Path) -> None:
        self._repo = repo
        self._folder = folder  # CACHE/models--org--name/snapshots/COMMIT
        self._commit = folder.name

    def complete(self) -> None:
        """Fetch what the cache lacks. If that is nothing, the hub is not asked."""
        optional = (*OPTIONAL_FILES, *head_files(self._folder))
        unknown = [name for name in optional if self._is_unknown(name)]
        has_weights = any((self._folder / name).is_file() for name in WEIGHTS)
        if unknown and has_weights and constants.HF_HUB_OFFLINE:
            logger.warning(
                "HF_HUB_OFFLINE is set, and the cache does not say whether %s has these files: %s. "
                "It is served without them, so it may lack its tokenizer or chat template. "
                "Load it once online to be sure.",
                self._repo,
                ", ".join(unknown),
            )
            return
        try:
            self._fetch_all(unknown, has_weights)
        except errors.LocalEntryNotFoundError as error:  # the hub did not answer
            if not has_weights:
                raise
            raise AdapterError(
                f"the cache has the weights of {self._repo}, but the hub cannot be asked whether a "
                f"tokenizer or a chat template belongs to them: {error.__cause__ or error}\n"
                "Try again, or set HF_HUB_OFFLINE=1 to serve what the cache has."
            ) from error

    def _fetch_all(self, optional: list[str], has_weights: bool) -> None:
        # A repository with a fully trained vision tower is refused, since an adapter cannot replace
        # the base model's. With no optional file left to fetch, the hub is not asked about that, so
        # a complete cache needs no network. The check comes first, so that a refused commit stays
        # incomplete and is checked again at the next load.
        if optional and self._remote_size(TRAINED_TOWER) is not None:
            raise trained_tower_error(self._repo)
        for name in optional:
            self._fetch(name)
        if not has_weights and not any(self._fetch(name) for name in WEIGHTS):
            raise no_weights_error(f"the hub repository {self._repo}")

    def _is_unknown(self, name: str) -> bool:
        """Whether the cache has neither the file nor a record of its absence."""
        cache = self._folder.parents[2]
        return try_to_load_from_cache(self._repo, name, cache, self._commit) is None

    def _fetch(self, name: str) -> bool:
        """Download a file if the commit has it, and return whether it does."""
        size = self._remote_size(name)
        if size is None:
            return False
        check_size(f"{name} of {self._repo}", size)
        hf_hub_download(self._repo, name, revision=self._commit)
        return True

    def _remote_size(self, name: str) -> int | None:
        """A file's size in bytes, or None if the commit has no such file."""
        try:
            info = hf_hub_download(self._repo, name, revision=self._commit, dry_run=True)
        except errors.RemoteEntryNotFoundError:
            return None
        return info.file_size or 0
