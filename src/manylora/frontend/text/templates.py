"""Runs a chat template, here or in a `Sandbox`.

Jinja's own sandbox keeps a template from reaching Python, but not from looping or allocating.
"""

import json
from typing import Any

from manylora.frontend.sandbox import Bounds, SandboxError
from manylora.spec.errors import ModelError

MAX_GROWTH = 2**20  # characters, beyond four times the size of the input


def render(job: dict[str, Any]) -> str:
    """`job` has the template, one conversation, the variables and transformers' switches."""
    from transformers.utils.chat_template_utils import render_jinja_template

    [text], _ = render_jinja_template(**job)
    return text


def check_syntax(template: str) -> None:
    from jinja2 import TemplateSyntaxError

    try:
        render({"chat_template": template, "conversations": [[]]})
    except TemplateSyntaxError as error:
        raise ModelError(f"the chat template is broken in line {error.lineno}: {error}") from error
    except Exception:  # it may well refuse an empty conversation
        return


def work(job: dict[str, Any], bounds: Bounds) -> str:
    from jinja2 import TemplateSyntaxError

    render({"chat_template": "", "conversations": [[]]})  # its imports take no time of the job's
    try:
        with bounds:
            text = render(job)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise SandboxError(str(error), broken=True) from None
    if len(text) > (most := 4 * len(json.dumps(job)) + MAX_GROWTH):
        raise SandboxError(f"it wrote more than {most} characters.", broken=True)
    return text
