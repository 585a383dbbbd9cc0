"""Where an adapter's files are: in a folder, on the Hugging Face Hub, or in S3."""

import os
import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from manylora.spec.errors import AdapterError, AdapterNotFoundError
from manylora.spec.resources import total_memory
from manylora.spec.settings import format_size

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of preference
NEW_EMBEDDINGS = "new_embeddings.safetensors"
TEMPLATES = "additional_chat_templates"  # the one subfolder that is read
# What says how an adapter reads and writes text. None of it is code.
TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATES}/tool_use.jinja"),
)
S3 = "s3://"
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class Files:
    config: Path
    weights: Path


def locate(source: str) -> Files:
    """Find the files of a folder, or download those of `org/name[@revision]` or `s3://...`."""
    if source.startswith(S3):
        return _from_s3(source)
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return _in_folder(Path(path))
    if os.path.exists(path):
        raise AdapterError(f"{source} is a file; give the folder that holds {CONFIG}.")
    if match := HUB_ID.fullmatch(source):
        return _in_folder(_download(match[1], match[2]))
    raise AdapterNotFoundError(
        f"{source!r:.300} is neither a folder nor a hub id (org/name or org/name@revision)."
    )


def pin(source: str) -> str:
    """A source for the same files, even if a branch, a link or the working directory moves.

    A hub id's files are downloaded. What is no source at all is left for `locate` to refuse.
    """
    if os.path.exists(path := os.path.expanduser(source)):
        return os.path.realpath(path)
    if match := HUB_ID.fullmatch(source):
        return f"{match[1]}@{_download(match[1], match[2]).name}"
    return source


def check_size(what: str, size: int) -> None:
    """Reading holds an adapter twice, and the host cache once more."""
    if size > (limit := total_memory() // 4):
        raise AdapterError(
            f"{what} takes {format_size(size)}, but an adapter may take {format_size(limit)}, a "
            "quarter of this machine's memory. Check that it is an adapter and not a whole model."
        )


def _in_folder(folder: Path) -> Files:
    try:
        if not (folder / CONFIG).is_file():
            inner = sorted(found.parent.name for found in folder.glob(f"*/{CONFIG}"))
            advice = f"one of its subfolders ({', '.join(inner[:5])})" if inner else "a folder"
            raise AdapterNotFoundError(
                f"{folder} has no {CONFIG}. Give {advice} that PEFT's save_pretrained wrote."
            )
        for name in WEIGHTS:
            if (folder / name).is_file():
                return Files(folder / CONFIG, folder / name)
    except OSError as error:
        raise AdapterError(f"cannot read {folder}: {error}") from error
    raise AdapterError(
        f"{folder} has {CONFIG} but neither {' nor '.join(WEIGHTS)}. "
        "If it is still being written, load it again later."
    )


def _from_s3(url: str) -> Files:
    """For one look, as a check takes: the copy lasts as long as the result."""
    from manylora.adapters.storage import s3  # which needs this module's names

    folder = Path(tempfile.mkdtemp(prefix="manylora-s3-"))
    try:
        s3.download(url, folder)
        files = _in_folder(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(files, shutil.rmtree, folder, ignore_errors=True)
    return files


def _download(repo: str, revision: str | None) -> Path:
    """Return the folder in the Hub's cache, which is named after its commit."""
    try:
        folder = Path(hf_hub_download(repo, CONFIG, revision=revision)).parent
        if any((folder / name).is_file() for name in WEIGHTS):
            return folder
        # By commit from here on: a branch could move between two files.
        # The weights come last, so that a folder that has them is whole.
        for name in (NEW_EMBEDDINGS, *TEXT_FILES):
            _download_file(repo, folder.name, name)
        if any(_download_file(repo, folder.name, name) for name in WEIGHTS):
            return folder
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
    raise AdapterError(f"the hub repository {repo} has neither {' nor '.join(WEIGHTS)}.")


def _download_file(repo: str, commit: str, name: str) -> bool:
    """Say whether the commit has this file."""
    try:
        plan = hf_hub_download(repo, name, revision=commit, dry_run=True)
    except errors.RemoteEntryNotFoundError:
        return False
    check_size(f"{name} of {repo}", plan.file_size or 0)
    hf_hub_download(repo, name, revision=commit)
    return True
