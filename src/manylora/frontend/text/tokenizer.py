"""A model's tokenizer with its chat templates. Every call blocks, and any thread may make it.

A template that is not trusted runs in a `Sandbox`, a child process with limits on time and memory.
"""

import copy
import hashlib
import inspect
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from manylora.frontend.query import Chat, check_unicode
from manylora.frontend.results import Tokens
from manylora.frontend.sandbox import Sandbox, SandboxError
from manylora.frontend.structured.formats import TOOL_FORMATS, choose
from manylora.frontend.text import chat_rendering
from manylora.frontend.text.chat_rendering import RenderJob
from manylora.frontend.text.detokenizer import Detokenizer, TokenBytes, decoder_types
from manylora.frontend.text.truncation import End, Truncator
from manylora.spec.errors import ModelError, RequestError
from manylora.spec.model import read_json

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
#: What holds for every tekken.json. Mistral's code knows it, so the file does not say it.
_TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
_COUNTING_CHUNK = 2**16  # characters that are tokenized at a time, when only their count matters


class Tokenizer:
    """Text to tokens and back, and chats to text."""

    def __init__(self, loaded: Any) -> None:
        """`loaded` is a tokenizer of transformers."""
        # transformers reconfigures its Rust backend on each call, which threads cannot share. So
        # the backend is configured once here, and then used directly.
        self._backend = loaded.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = loaded.split_special_tokens
        self._reserved_variables = {*inspect.signature(loaded.apply_chat_template).parameters}

        self.token_bytes = TokenBytes(self._backend)
        self.eos: int | None = loaded.eos_token_id
        #: `bos_token` and the like, which templates read as variables.
        self.special_tokens: dict[str, str] = dict(loaded.special_tokens_map)
        #: Where the templates must run if they are an adapter's, and so not trusted.
        self.sandbox: Sandbox | None = None

        templates = loaded.chat_template
        if not isinstance(templates, dict):
            templates = {"default": templates}
        #: Jinja sources by name. "tool_use", if there is one, is for chats with tools.
        self.templates: dict[str, str] = {
            name: templates[name] for name in ("default", "tool_use") if templates.get(name)
        }

    def share_backend_if_equal(self, base: "Tokenizer") -> None:
        """Use the base model's backend in place of this one's, if the two are equal.

        Trainers save the base's tokenizer again in other bytes, and one copy in memory is enough.
        """
        same_size = base._backend.get_vocab_size() == self._backend.get_vocab_size()
        if same_size and base._fingerprint == self._fingerprint:
            self._backend = base._backend
            self.token_bytes = base.token_bytes

    @cached_property
    def _fingerprint(self) -> tuple[bytes, bool]:
        digest = hashlib.sha256(self.to_json().encode()).digest()
        return digest, self._backend.encode_special_tokens

    def with_templates(self, templates: dict[str, str], sandbox: Sandbox) -> "Tokenizer":
        """Return a copy that renders chats with an adapter's templates, in `sandbox`."""
        other = copy.copy(self)
        other.templates = templates
        other.sandbox = sandbox
        return other

    def acts_like(self, other: "Tokenizer") -> bool:
        """Whether both give the same tokens for every text and chat, and end on the same token.

        A special token that no template names, such as a trainer's pad token, makes no difference.
        An adapter whose tokenizer acts like the base model's is given the base model's instead.
        """
        if self._backend is not other._backend:
            return False
        if self.eos != other.eos or self.templates != other.templates:
            return False
        sources = "".join(self.templates.values())
        used = [name for name in self.special_tokens | other.special_tokens if name in sources]
        return all(self.special_tokens.get(name) == other.special_tokens.get(name) for name in used)

    def to_json(self) -> str:
        """Return the tokenizer as a tokenizer.json, for grammar compilers and for comparisons."""
        return self._backend.to_str()

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int] | None:
        """Return the text's tokens, or None if a rough count of a huge text exceeds `2 * limit`.

        `limit` only bounds the work. The result may be longer, so callers check its length.
        """
        check_unicode(text, "prompt")
        if self._is_far_over(text, limit):
            return None
        return self._encode_batch([text], add_special_tokens)[0]

    def encode_pair(
        self, first: str, second: str, add_special_tokens: bool, limit: int
    ) -> list[int] | None:
        """Like `encode`, for a reranker's query and document, joined by the template for pairs."""
        for text in (first, second):
            check_unicode(text, "prompt")
            if self._is_far_over(text, limit):
                return None
        pair = [(first, second)]
        return self._backend.encode_batch_fast(pair, add_special_tokens=add_special_tokens)[0].ids

    def encode_end(
        self, text: str, add_special_tokens: bool, limit: int, end: End, count: int
    ) -> list[int] | None:
        """Like `encode`, but only the `count` tokens at one end are needed, and returned."""
        check_unicode(text, "prompt")
        text = Truncator(self._encode_batch, end).shorten(text, count)
        ids = self.encode(text, add_special_tokens, limit)
        if ids is None:
            return None
        return ids[:count] if end == "first" else ids[-count:]

    def _is_far_over(self, text: str, limit: int) -> bool:
        # Tokenizing a huge text whole takes much memory, so its tokens are first counted in chunks.
        suspiciously_long = len(text) > 16 * limit + 1024
        return suspiciously_long and self._has_more_tokens(text, 2 * limit)

    def _has_more_tokens(self, text: str, count: int) -> bool:
        """Count a chunk at a time, in little memory, and stop once `count` is passed."""
        size = min(8 * count + 1024, _COUNTING_CHUNK)
        seen = 0
        for start in range(0, len(text), size):
            [ids] = self._encode_batch([text[start : start + size]])
            seen += len(ids) - 16  # a cut through a word makes a few more tokens
            if seen > count:
                return True
        return False

    def _encode_batch(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        # Only the backend's batch calls release the GIL, so even one text goes as a batch.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def placeholder_text(self, token: int) -> str:
        """Return the text of the token that stands for an image or a video in a prompt."""
        text = self._backend.id_to_token(token)
        if text is None:
            raise RequestError(f"the tokenizer lacks token {token}, a placeholder.", "messages")
        return text

    def describe(self, text: str, add_special_tokens: bool) -> Tokens:
        """Return the text's tokens with their spans in the text and their names."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        return Tokens(text, ids, encoding.offsets, [self._backend.id_to_token(i) for i in ids])

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        """Decode a whole text, so without the space that some tokenizers put before its start."""
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def token_starts(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the character at which each of the text's tokens starts.

        These are the `text_offset` values in the logprobs of a prompt that a completion echoes.
        """
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        starts = []
        previous_end = 0
        for start, end in encoding.offsets:
            # A token's span may be trimmed of its leading space, so the end of the token before
            # is the better start. A token that the tokenizer adds has the span (0, 0).
            starts.append(min(start, previous_end) if end else previous_end)
            previous_end = max(previous_end, end)
        return starts

    def decode_with_starts(self, ids: list[int]) -> tuple[str, list[int]]:
        """Return the tokens' text, and the character at which each token starts in it.

        It replaces `token_starts` for an echoed prompt that was truncated or was not sent as text.
        """
        detokenizer = Detokenizer(self.token_bytes, skip_special_tokens=False)
        texts = []
        starts = []
        length = 0
        for token_id in ids:
            starts.append(length)
            text = detokenizer.add(token_id)
            texts.append(text)
            length += len(text)
        return "".join(texts) + detokenizer.flush(), starts

    def template_for(self, chat: Chat) -> str:
        """Return the source of the template that renders this chat."""
        if chat.tools and "tool_use" in self.templates:
            return self.templates["tool_use"]
        if "default" in self.templates:
            return self.templates["default"]
        raise RequestError(
            "this model has no chat template; send a text prompt, or put a "
            "chat_template.jinja in its folder.",
            "messages",
        )

    def tool_format(self, chat: Chat, option: str) -> str | None:
        """Name the format of the model's calls, if it is known. `option` is `--tool-format`."""
        template = self.template_for(chat)
        found = choose(TOOL_FORMATS, option, template)
        if found is None:
            return None
        return found.variant(template, lambda word: bool(self.token_bytes.ids_of([word])))

    def render(self, chat: Chat, sandbox: Sandbox | None = None, tool_format: str = "auto") -> str:
        """Return a chat's prompt, made in a sandbox if one is given or the template needs one.

        The caller gives a `sandbox` for a large chat, on which even a trusted template may take too
        long. `tool_format` is the value of `--tool-format`.
        """
        # One of these names would let a request bring a template of its choice.
        reserved = self._reserved_variables.intersection(chat.variables)
        if reserved:
            raise RequestError(
                f"chat_template_kwargs may not set {min(reserved)}.", "chat_template_kwargs"
            )
        job = self._render_job(self.template_for(chat), chat, self.tool_format(chat, tool_format))
        sandbox = self.sandbox or sandbox
        try:
            if sandbox:
                return sandbox.run(msgspec.structs.asdict(job))
            return chat_rendering.render(job)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template failed: {error!s:.500}", "messages") from error

    def find_template_fault(self, sandbox: Sandbox) -> str | None:
        """Try each template on a short chat, and return the error of one that can serve nothing.

        An adapter with such a template is refused when it is loaded.
        """
        hello = Chat([{"role": "user", "content": "Hello"}])
        for template in self.templates.values():
            try:
                sandbox.run(msgspec.structs.asdict(self._render_job(template, hello, None)))
            except SandboxError as error:
                if error.broken:  # a template that only refuses this chat may take others
                    return str(error)
        return None

    def _render_job(self, template: str, chat: Chat, tool_format: str | None) -> RenderJob:
        return RenderJob(
            template=template,
            special_tokens=self.special_tokens,
            variables=dict(chat.variables),
            messages=chat.normalized_messages(),
            tools=chat.normalized_tools(),
            may_call_tools=chat.tool_choice != "none",
            tool_format=tool_format,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """Load the tokenizer in a folder, or return None if the folder holds no vocabulary."""
    if not any((folder / name).exists() for name in VOCABULARY_FILES):
        return None
    try:
        loaded = _load_with_transformers(folder)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in tokenizers' Rust code is no `Exception`
        raise ModelError(f"cannot read the tokenizer in {folder}: {error}") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise ModelError(
            f"the tokenizer in {folder} is a {type(loaded).__name__}, which is not supported; "
            "one that has a tokenizer.json is."
        )
    # Older processors save their template in this file, and transformers prefers it to the
    # tokenizer's for a chat with images.
    older_file = folder / "chat_template.json"
    if older_file.exists() and not (folder / "chat_template.jinja").exists():
        loaded.chat_template = read_json(older_file).get("chat_template") or loaded.chat_template
    return Tokenizer(loaded)


def _load_with_transformers(folder: Path) -> Any:
    # This import takes seconds, so it waits until now, when the engine is starting beside it.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # If mistral-common is installed, transformers would read a tekken.json with that package,
    # which has neither the Rust backend nor a Jinja template.
    loaded = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False, **_missing_tekken_settings(folder)
    )
    if _lost_byte_level(loaded, folder / "tokenizer.json"):
        return PreTrainedTokenizerFast.from_pretrained(folder)  # takes tokenizer.json as it is
    return loaded


def _missing_tekken_settings(folder: Path) -> dict[str, Any]:
    """If tekken.json is the only vocabulary, return what tokenizer_config.json leaves unsaid."""
    vocabularies = [name for name in VOCABULARY_FILES if (folder / name).exists()]
    if vocabularies != ["tekken.json"]:
        return {}
    path = folder / "tokenizer_config.json"
    config = read_json(path) if path.exists() else {}
    return {name: value for name, value in _TEKKEN_SETTINGS.items() if name not in config}


def _lost_byte_level(loaded: Any, path: Path) -> bool:
    """Whether transformers made a SentencePiece-style tokenizer of a byte-level tokenizer.json.

    Some versions do so when the folder names the class `LlamaTokenizerFast`, as that of
    DeepSeek-R1-Distill-Llama does. Every space in a prompt would then be lost.
    """
    if not hasattr(loaded, "backend_tokenizer") or not path.exists():
        return False
    decoder = loaded.backend_tokenizer.decoder
    if decoder and "ByteLevel" in decoder_types(msgspec.json.decode(decoder.__getstate__())):
        return False
    fields = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
    saved_decoder = msgspec.json.decode(fields.get("decoder", b"null"))
    return bool(saved_decoder) and "ByteLevel" in decoder_types(saved_decoder)
