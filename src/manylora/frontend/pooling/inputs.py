"""Turns the input of a pooling query into tokens, and says which positions the engine is to read.

A *task head* describes a classifier or an embedding. One from sentence-transformers may have named
*instructions* (its "prompts"), which go before an input, and may want texts as chat messages.
"""

from typing import NamedTuple

from msgspec.structs import replace

from manylora.frontend.multimodal.media import PlacedVisual
from manylora.frontend.pooling.tasks import is_by_token
from manylora.frontend.query import Chat, PoolingOptions, Query
from manylora.frontend.text.adapter_tokenizers import TokenizerInfo
from manylora.frontend.text.prompts import Prompts, PromptTooLongError
from manylora.spec.errors import RequestError
from manylora.spec.pooling import Pooling, TaskHead

_STANDARD_INSTRUCTIONS = {"query": "", "document": ""}  # every embedding has these two names


class _Pair(NamedTuple):
    """Two texts that the tokenizer joins, with whatever tokens it puts between them."""

    first: str
    second: str


_Input = str | list[int] | Chat | _Pair


class PoolingInput:
    """One query's input on its way to the engine."""

    def __init__(
        self, query: Query, head: TaskHead, prompts: Prompts, tokenizer_info: TokenizerInfo
    ) -> None:
        assert query.pooling is not None
        self._query = query
        self._options = query.pooling
        self._head = head
        self._prompts = prompts
        self._tokenizer_info = tokenizer_info
        self._instruction = _instruction(query.prompt, query.pooling, head)

    async def encode(self) -> tuple[list[int], list[PlacedVisual], Pooling]:
        """Return the tokens, the images among them, and what to ask the engine for."""
        given = self._with_instruction()
        keep = self._kept_tokens()
        prompt = await self._tokenize(given) if isinstance(given, _Pair) else given
        query = replace(self._query, prompt=prompt, truncate=keep)
        try:
            ids, visuals = await self._prompts.encode(query, self._tokenizer_info)
        except PromptTooLongError as error:
            raise self._too_long(error.count, error.param) from None
        if self._head.max_tokens is not None and len(ids) > self._head.max_tokens:
            raise self._too_long(str(len(ids)), "prompt")
        # Cutting on the right drops the closing tokens, so they replace the last ones kept. An
        # input of exactly `keep` tokens was not cut, and already ends with them.
        if len(ids) == keep and query.truncate_side == "right" and not isinstance(given, list):
            closing = await self._closing_tokens(given)
            text_start = visuals[-1].end if visuals else 0
            if 0 < len(closing) < len(ids) - text_start:
                ids = ids[: -len(closing)] + closing
        return ids, visuals, await self._pooling(ids, given)

    def _too_long(self, count: str, param: str | None) -> RequestError:
        """The refusal of an input of `count` tokens, which names the tightest of the limits."""
        longest = self._prompts.longest_prompt
        if self._head.max_tokens is not None and self._head.max_tokens <= longest:
            limit = f"this model's max_seq_length is {self._head.max_tokens}"
        elif self._prompts.limits_prompts:
            limit = f"this server's limit is {longest}"
        else:
            limit = f"this model's maximum context length is {longest}"
        return RequestError(
            f"the input has {count} tokens, but {limit}. "
            "Shorten it, or set truncate_prompt_tokens to -1.",
            param,
        )

    def _with_instruction(self) -> _Input:
        """The input as sentence-transformers hands it to the tokenizer or the chat template."""
        prompt = self._query.prompt
        second = self._options.second_text
        if prompt == "" or second == "":
            raise RequestError("the input is empty.", "prompt")
        if isinstance(prompt, list):
            return prompt
        system = [{"role": "system", "content": self._instruction}] if self._instruction else []
        if isinstance(prompt, Chat):
            if not system:
                return prompt
            return replace(prompt, messages=[*system, *prompt.checked_messages()])
        if self._head.as_chat:
            by_role = {"user": prompt} if second is None else {"query": prompt, "document": second}
            messages = [{"role": role, "content": text} for role, text in by_role.items()]
            return Chat([*system, *messages], add_generation_prompt=False)
        text = self._instruction + prompt
        return text if second is None else _Pair(text, second)

    def _kept_tokens(self) -> int | None:
        """The length that the input is cut to, if the query or `--truncate-prompts` asks for it."""
        longest = self._prompts.longest_prompt
        longest = min(self._head.max_tokens or longest, longest)
        keep = self._query.truncate
        if keep == -1:
            keep = longest
        if self._prompts.truncates:
            keep = min(keep or longest, longest)
        if keep is not None and self._instruction and self._query.truncate_side == "left":
            raise RequestError(
                "truncating on the left would cut off the prompt that goes before the input.",
                "truncation_side",
            )
        return keep

    async def _closing_tokens(self, given: str | Chat | _Pair) -> list[int]:
        """The tokens that follow the last text, whatever it is, such as an end token.

        A model that reads its last token was trained on these, so truncation must keep them.
        """
        one = await self._tokenize(_with_last_text(given, "a"))
        other = await self._tokenize(_with_last_text(given, "b"))
        count = 0
        while count < min(len(one), len(other)) and one[-count - 1] == other[-count - 1]:
            count += 1
        return one[len(one) - count :]

    async def _tokenize(self, given: str | Chat | _Pair) -> list[int]:
        special = self._query.add_special_tokens
        if isinstance(given, _Pair):
            return await self._prompts.tokenize_pair(*given, self._tokenizer_info, special)
        tokens = await self._prompts.tokenize(given, self._tokenizer_info, special, detail=False)
        return tokens.ids

    async def _pooling(self, ids: list[int], given: _Input) -> Pooling:
        """Say which positions' hidden states the engine is to read, and how to reduce them.

        Unless the head `pools_prompt`, the instruction before a plain text is left out.
        """
        head = self._head
        end = len(ids)
        if is_by_token(self._options, head):
            return Pooling(0, end, "none")
        if head.kind == "classify":  # as in transformers, the last token that is no padding
            while end > 1 and ids[end - 1] == head.pad_token:
                end -= 1
        start = 0
        if self._instruction and not head.pools_prompt and isinstance(given, str):
            start = await self._instruction_length()
            if start >= end:
                raise RequestError("the input has no token of its own after the prompt.", "prompt")
        if head.pooling == "lasttoken":
            return Pooling(end - 1, end)
        if head.pooling == "cls":
            return Pooling(start, start + 1)
        return Pooling(start, end, head.pooling)

    async def _instruction_length(self) -> int:
        """As sentence-transformers counts it: tokenized alone, without a final special token."""
        ids = await self._tokenize(self._instruction)
        tokenizer = self._tokenizer_info.tokenizer
        assert tokenizer is not None
        ends_in_special_token = bool(ids) and ids[-1] in tokenizer.token_bytes.special_ids
        return len(ids) - ends_in_special_token


def _instruction(prompt: object, options: PoolingOptions, head: TaskHead) -> str:
    """The text that goes before the input. Token ids are used as they are."""
    name = options.prompt_name
    if name is None:
        if head.default_prompt is None or isinstance(prompt, list):
            return ""
        name = head.default_prompt
    known = _STANDARD_INSTRUCTIONS | head.prompts
    if name not in known:
        raise RequestError(
            f"prompt_name is {name!r:.100}, but this model's prompts are {list(known)!r:.500}.",
            "prompt_name",
        )
    if known[name] and isinstance(prompt, list):
        raise RequestError("prompt_name needs a text, and the input is token ids.", "prompt_name")
    return known[name]


def _with_last_text(given: str | Chat | _Pair, text: str) -> str | Chat | _Pair:
    if isinstance(given, Chat):
        *earlier, last = given.messages
        return replace(given, messages=[*earlier, {**last, "content": text}])
    return _Pair(text, text) if isinstance(given, _Pair) else text
