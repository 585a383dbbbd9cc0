"""A model's tokenizer and chat template. Every call blocks, and any thread may make it."""

import copy
import hashlib
import inspect
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from manylora.frontend.query import Chat, check_unicode
from manylora.frontend.results import Tokens
from manylora.frontend.sandbox import Sandbox, SandboxError
from manylora.frontend.text import templates
from manylora.frontend.text.detokenizer import Detokenizer, TokenBytes
from manylora.spec.errors import ModelError, RequestError
from manylora.spec.model import read_json

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_LOOPS_OVER_PARTS = re.compile(r"""\bin \w{1,40}(\.content|\[['"]content['"]\]) ?-?%""")


class Tokenizer:
    def __init__(self, loaded: Any) -> None:
        """`loaded` comes from transformers."""
        # transformers reconfigures its backend on each call, which threads cannot share.
        self._backend = loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = loaded.split_special_tokens
        self._not_variables = {*inspect.signature(loaded.apply_chat_template).parameters}
        self.sandbox: Sandbox | None = None  # where an adapter's templates run
        self.token_bytes = TokenBytes(self._backend)
        self.eos: int | None = loaded.eos_token_id
        self.variables: dict[str, Any] = dict(loaded.special_tokens_map)  # for templates
        given = loaded.chat_template
        named = given if isinstance(given, dict) else {"default": given}
        self.templates: dict[str, str] = {
            name: named[name] for name in ("default", "tool_use") if named.get(name)
        }

    @cached_property
    def _fingerprint(self) -> tuple[bytes, bool]:
        described = self.to_json().encode()
        return hashlib.sha256(described).digest(), self._backend.encode_special_tokens

    def share(self, base: "Tokenizer | None") -> None:
        """Trainers save the base's tokenizer again in other bytes, and one in memory is enough."""
        same_size = base and base._backend.get_vocab_size() == self._backend.get_vocab_size()
        if base and same_size and base._fingerprint == self._fingerprint:
            self._backend, self.token_bytes = base._backend, base.token_bytes

    def with_templates(self, named: dict[str, str], sandbox: Sandbox) -> "Tokenizer":
        other = copy.copy(self)
        other.templates, other.sandbox = named, sandbox
        return other

    def acts_like(self, other: "Tokenizer") -> bool:
        """A special token that no template names, such as a trainer's pad, is nothing."""
        source = "".join(self.templates.values())
        named = [name for name in self.variables | other.variables if name in source]
        return (
            self._backend is other._backend
            and (self.eos, self.templates) == (other.eos, other.templates)
            and all(self.variables.get(name) == other.variables.get(name) for name in named)
        )

    def to_json(self) -> str:
        return self._backend.to_str()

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

    def spelling(self, token: int) -> str:
        if (text := self._backend.id_to_token(token)) is None:
            raise RequestError(f"the tokenizer lacks token {token}, a placeholder.", "messages")
        return text

    def describe(self, text: str, add_special_tokens: bool) -> Tokens:
        [found] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return Tokens(text, found.ids, found.offsets, [*map(self._backend.id_to_token, found.ids)])

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        """As a whole text, so without the space that some tokenizers put before its first word."""
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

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
        detokenizer, parts, reached = Detokenizer(self.token_bytes, False), [], 0
        for token_id in prompt:
            offsets.append(reached)
            parts.append(detokenizer.add(token_id))
            reached += len(parts[-1])
        return "".join(parts) + detokenizer.flush(), offsets

    def template_for(self, chat: Chat) -> str:
        named = self.templates
        if template := (named.get("tool_use") if chat.tools else None) or named.get("default"):
            return template
        raise RequestError(
            "this model has no chat template; send a text prompt, or put a "
            "chat_template.jinja in its folder.",
            "messages",
        )

    def render(self, chat: Chat, sandbox: Sandbox | None = None) -> str:
        """In the sandbox, if it is given or the template is an adapter's."""
        # One of these names would let a request bring its own template.
        if taken := self._not_variables.intersection(chat.variables):
            raise RequestError(
                f"chat_template_kwargs may not set {min(taken)}.", "chat_template_kwargs"
            )
        job, sandbox = self._job(self.template_for(chat), chat), self.sandbox or sandbox
        try:
            return sandbox.run(job) if sandbox else templates.render(job)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {error!s:.500}", "messages") from error

    def flaw(self, sandbox: Sandbox) -> str | None:
        """What shows, on a short chat, that one of the templates can serve no request."""
        for template in self.templates.values():
            try:
                sandbox.run(self._job(template, Chat([{"role": "user", "content": "Hello"}])))
            except SandboxError as error:
                if error.broken:
                    return str(error)
        return None

    def _job(self, template: str, chat: Chat) -> dict[str, Any]:
        # Some vision models' templates would write nothing for a plain string.
        parts = "string" not in template and bool(_LOOPS_OVER_PARTS.search(template))
        return {
            **self.variables,
            **chat.variables,
            "chat_template": template,
            "conversations": [chat.plain_messages("[TOOL_CALLS]" in template, parts)],
            "tools": chat.plain_tools() or None,
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
        }


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder holds no vocabulary."""
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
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
    # An older processor's file, which transformers prefers for a chat with images.
    if (path := folder / "chat_template.json").exists() and not path.with_suffix(".jinja").exists():
        loaded.chat_template = read_json(path).get("chat_template") or loaded.chat_template
    return Tokenizer(loaded)
