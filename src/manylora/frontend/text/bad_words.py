"""Turns `bad_words` into the runs of tokens that the engine keeps out of an answer."""

from collections.abc import Sequence

from manylora.frontend.query import check_unicode
from manylora.frontend.text.tokenizer import Tokenizer
from manylora.spec.errors import RequestError
from manylora.spec.sampling import MAX_BAD_WORD_TOKENS


def banned_runs(words: Sequence[str], tokenizer: Tokenizer | None) -> tuple[tuple[int, ...], ...]:
    """Each word's tokens at the start of a text, and after a space.

    As in vLLM, the model can still spell a word with other tokens, or in another case.
    """
    if tokenizer is None:
        raise RequestError("bad_words needs a tokenizer, and this model has none.", "bad_words")
    runs: dict[tuple[int, ...], None] = {}
    for word in words:
        check_unicode(word, "bad_words")
        for text in (word.lstrip(), f" {word.lstrip()}"):
            # No special tokens are added. None comes back for a text far over the limit.
            tokens = tokenizer.encode(text, False, MAX_BAD_WORD_TOKENS)
            if tokens is None or len(tokens) > MAX_BAD_WORD_TOKENS:
                message = f"a bad word has more than {MAX_BAD_WORD_TOKENS} tokens."
                raise RequestError(message, "bad_words")
            if tokens:
                runs[tuple(tokens)] = None
    return tuple(runs)
