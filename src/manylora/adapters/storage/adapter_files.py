"""The names of the files that make up a saved adapter, and how large they may be."""

import json
from pathlib import Path

from manylora.spec.errors import AdapterError
from manylora.spec.resources import total_memory
from manylora.spec.settings import format_size

CONFIG = "adapter_config.json"
#: Only the first of these that exists is read. The first two are PEFT's, in its order of
#: preference, and the last is MLX's.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
#: The rows of tokens that the adapter adds to the vocabulary.
NEW_EMBEDDINGS = "new_embeddings.safetensors"
#: The subfolder with further chat templates.
TEMPLATES = "additional_chat_templates"
#: The tokenizer, the chat templates and the end tokens. None of these files is code.
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATES}/tool_use.jinja",
)
OPTIONAL_FILES = (NEW_EMBEDDINGS, *TEXT_FILES)

MODEL_CONFIG = "config.json"  # a classifier's labels, if its trainer saved them
MODULES = "modules.json"  # sentence-transformers' list of what follows the model
#: The modules of that list that are served, and the subfolders that it saves them in.
MODULE_FOLDERS = {
    "Transformer": ("",),
    "Pooling": ("1_Pooling",),
    "Dense": ("2_Dense",),
    "Normalize": ("2_Normalize", "3_Normalize"),
}
DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # the first that exists is read
#: What describes a classifier or an embedding. No other adapter's folder is searched for these.
HEAD_FILES = (
    MODULES,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    *(str(Path(folder, MODEL_CONFIG)) for each in MODULE_FOLDERS.values() for folder in each),
    *(f"{MODULE_FOLDERS['Dense'][0]}/{name}" for name in DENSE_WEIGHTS),
)
_TASKS_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION")
#: Where ms-swift's `lora_llm` tuner saves the vision tower, which it trains in full.
TRAINED_TOWER = "vit.safetensors"

MAX_TEXT_BYTES = 64 * 2**20  # for all text files together; the largest tokenizers take about half


def head_files(folder: Path) -> tuple[str, ...]:
    """`HEAD_FILES` if the config in this folder is a classifier's or an embedding's, else none."""
    try:
        if not (folder / CONFIG).is_file():
            return ()
        with (folder / CONFIG).open("rb") as file:
            task_type = json.loads(file.read(2**20))["task_type"]
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        return ()  # if the config is broken, reading the adapter says so
    return HEAD_FILES if task_type in _TASKS_WITH_HEADS else ()


def check_size(what: str, size: int) -> None:
    """Refuse more than a quarter of the machine's memory.

    An adapter is in memory twice while it is read, and a third time in the host cache.
    """
    limit = total_memory() // 4
    if size > limit:
        raise AdapterError(
            f"{what} takes {format_size(size)}, but an adapter may take {format_size(limit)}, a "
            "quarter of this machine's memory. Check that it is an adapter and not a whole model."
        )


def no_weights_error(source: str, advice: str = "") -> AdapterError:
    """The error that folders, the hub and S3 share. `source` names the place for the user."""
    message = f"{source} has {CONFIG} but neither {' nor '.join(WEIGHTS)}. {advice}"
    return AdapterError(message.strip())


def trained_tower_error(source: str) -> AdapterError:
    return AdapterError(
        f"{source} has {TRAINED_TOWER}, a vision tower that ms-swift trained in full, and an "
        "adapter cannot replace the tower. Merge it with `swift export --adapters FOLDER "
        "--merge_lora true`, and serve that model."
    )
