"""A model's tokenizer and chat template. Every call blocks, and any thread may make it."""

import inspect
from pathlib import Path
from typing import Any

from manylora.frontend.query import Chat, check_unicode
from manylora.frontend.text import Detokenizer, Pieces
from manylora.spec.errors import ModelError, RequestError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Tokenizer:
    def __init__(self, loaded: Any) -> None:
        """`loaded` comes from transformers."""
        self._loaded = loaded
        # transformers reconfigures its backend on each call, which threads cannot share.
        self._backend = loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = loaded.split_special_tokens
        self._not_variables = {*inspect.signature(loaded.apply_chat_template).parameters}
        self.pieces = Pieces(self._backend)
        self.eos: int | None = loaded.eos_token_id

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int] | None:
        """The text's tokens, or None as soon as it is clear that they are far above `limit`."""
        check_unicode(text, "prompt")
        size = 16 * limit + 1024
        while size < len(text):
            if len(self._ids(text[:size], False)) > 2 * limit + 16:
                return None
            size *= 4
        return self._ids(text, add_special_tokens)

    def _ids(self, text: str, special: bool) -> list[int]:
        # Only the batch calls release the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids

    def spell(self, prompt: str | list[int], add_special_tokens: bool) -> tuple[str, list[int]]:
        """A prompt's text, and the character at which each of its tokens starts."""
        offsets = []
        if isinstance(prompt, str):
            [tokens] = self._backend.encode_batch([prompt], add_special_tokens=add_special_tokens)
            # A token's own start may be trimmed of its space; the last one's end is not.
            reached = 0
            for start, end in tokens.offsets:
                offsets.append(min(start, reached) if end else reached)
                reached = max(reached, end)
            return prompt, offsets
        detokenizer, parts, reached = Detokenizer(self.pieces, False), [], 0
        for token_id in prompt:
            offsets.append(reached)
            parts.append(detokenizer.add(token_id))
            reached += len(parts[-1])
        return "".join(parts) + detokenizer.flush(), offsets

    def render(self, chat: Chat) -> str:
        if not self._loaded.chat_template:
            raise RequestError(
                "this model has no chat template; send a text prompt, or put a "
                "chat_template.jinja in its folder.",
                "messages",
            )
        # One of these names would let a request bring its own template.
        if taken := self._not_variables.intersection(chat.variables):
            raise RequestError(
                f"chat_template_kwargs may not set {min(taken)}.", "chat_template_kwargs"
            )
        messages = chat.plain_messages()
        try:
            return self._loaded.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **chat.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {error!s:.500}", "messages") from error


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder holds no vocabulary."""
    if not any((folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    from transformers import AutoTokenizer  # takes seconds, so it waits until the engine starts

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain `Exception`
        raise ModelError(f"cannot read the tokenizer in {folder}: {error}") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise ModelError(
            f"the tokenizer in {folder} is a {type(loaded).__name__}, which is not supported; "
            "one that has a tokenizer.json is."
        )
    return Tokenizer(loaded)
