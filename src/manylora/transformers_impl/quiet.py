"""Keeps what transformers and PEFT print for their own users out of our output."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers.utils import logging


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """No progress bars and no warnings in this block.

    That also hides warnings that matter, as of missing weights, so callers must check for those.
    The settings are put back afterwards, since the process may be that of a user of `LLM`.
    """
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.ERROR)
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
