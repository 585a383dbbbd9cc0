"""The names of the files that make up a saved adapter, and how large they may be."""

from manylora.spec.errors import AdapterError
from manylora.spec.resources import total_memory
from manylora.spec.settings import format_size

CONFIG = "adapter_config.json"
#: Only the first of these that exists is read. The first two are PEFT's, in its order of
#: preference, and the last is MLX's.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
#: The rows of tokens that the adapter adds to the vocabulary.
NEW_EMBEDDINGS = "new_embeddings.safetensors"
#: The one subfolder that is read.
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
#: Where ms-swift's `lora_llm` tuner saves the vision tower, which it trains in full.
TRAINED_TOWER = "vit.safetensors"

MAX_TEXT_BYTES = 64 * 2**20  # for all text files together; the largest tokenizers take about half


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
    message = f"{source} has {CONFIG} but neither {' nor '.join(WEIGHTS)}. {advice}"
    return AdapterError(message.strip())


def trained_tower_error(source: str) -> AdapterError:
    return AdapterError(
        f"{source} has {TRAINED_TOWER}, a vision tower that ms-swift trained in full, and an "
        "adapter cannot replace the tower. Merge it with `swift export --adapters FOLDER "
        "--merge_lora true`, and serve that model."
    )
