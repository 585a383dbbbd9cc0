"""Turns a chat into a prompt, and makes sure that the template leaves nothing out.

Many templates silently skip what they have no rule for: a role, a second system message, tools. So
each chat is first *traced*: it is rendered with a unique number, a *tag*, in place of every text
and of every name of a tool or a call. A tag that is not in the output shows what would be lost.
Tools, calls and results are then written as text if the tool format is known; any other loss is an
error.

A template may also decide by a text, say a system message that is "on" or "off". It then skips or
refuses a tag, although it reads the real text. So a text is only lost if the real prompt stays the
same when that one text is changed.

`render` runs the template in the calling thread, and `work` in a `Sandbox` process. Jinja's own
sandbox keeps a template from reaching Python, but not from looping or allocating without end. So
adapters' templates, and large chats on any template, go through `work`.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec

from manylora.frontend.sandbox import Bounds, SandboxError
from manylora.frontend.text.chat_messages import Conversation, Message, Tool, text_part
from manylora.frontend.text.chat_template import ChatTemplate, get_template, run_jinja
from manylora.frontend.text.tool_prompts import inline_calls, inline_results, inline_tools

MAX_GROWTH = 2**20  # characters that a sandboxed template may write beyond four times its input
# Tags are digits, which survive a template's escaping, trimming and changes of case.
_TAG_PREFIX = "90417263"
_TAG = re.compile(_TAG_PREFIX + r"\d{8}")

_Kind = Literal["message", "result", "call", "tool"]
_Change = Callable[[Conversation], Conversation]


class RenderJob(msgspec.Struct, frozen=True, kw_only=True):
    """All that is needed to render one chat, as plain data that can go to another process."""

    template: str
    special_tokens: dict[str, str]
    variables: dict[str, Any]  # the request's `chat_template_kwargs`
    messages: list[Message]  # normalized, as `chat_messages.py` defines it
    tools: list[Tool]
    may_call_tools: bool  # if not, the model need not see the tools
    tool_format: str | None  # a name in `formats/`
    add_generation_prompt: bool
    continue_final_message: bool


class DroppedInputError(Exception):
    """The template would leave a part of the chat out of the prompt."""


def render(job: RenderJob) -> str:
    return _render(job, _fit_to_template(job))


def work(fields: dict[str, Any], bounds: Bounds) -> str:
    """Do what `render` does, within a sandbox's bounds. `fields` are those of a `RenderJob`.

    A `broken` error says that the template is invalid or overran a bound, as opposed to refusing
    this one chat.
    """
    from jinja2 import TemplateSyntaxError

    run_jinja("", {"conversations": [[]]})  # so that imports do not count as the template's time
    job = RenderJob(**fields)
    try:
        with bounds:
            conversation = _fit_to_template(job)
        with bounds:
            prompt = _render(job, conversation)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise SandboxError(str(error), broken=True) from None
    max_length = 4 * len(json.dumps(fields)) + MAX_GROWTH
    if len(prompt) > max_length:
        raise SandboxError(f"it wrote more than {max_length} characters.", broken=True)
    return prompt


def _template_of(job: RenderJob) -> ChatTemplate:
    return get_template(job.template, tuple(job.special_tokens.items()))


def _render(job: RenderJob, conversation: Conversation) -> str:
    return _template_of(job).render(
        conversation, job.variables, job.add_generation_prompt, job.continue_final_message
    )


def _fit_to_template(job: RenderJob) -> Conversation:
    """Return the chat in a form of which the template writes everything, or raise."""
    template = _template_of(job)
    trace = _Trace(job, template)
    if trace.conversation.has_role("developer") and not template.knows_developer_role:
        trace.rewrite(partial(_rename_role, old="developer", new="system"))
    # "function" is the older name of the tool role, on which some models were trained.
    if trace.conversation.has_role("function") and (trace.raised or trace.loses("result")):
        trace.rewrite(partial(_rename_role, old="function", new="tool"))

    if job.tool_format is not None:
        # Some templates do not skip the tool role but raise, and then the trace shows no loss.
        has_results = trace.conversation.has_role("tool")
        refuses_results = has_results and trace.raised and not template.takes_tool_role
        if refuses_results or trace.loses("call"):
            trace.rewrite(partial(inline_calls, tool_format=job.tool_format))
        if refuses_results or trace.loses("result"):
            trace.rewrite(inline_results)
        if trace.loses("tool"):
            role = "system" if template.takes_system_role else "user"
            trace.rewrite(partial(inline_tools, tool_format=job.tool_format, role=role))

    loss = trace.find_real_loss()
    if loss is not None:
        raise DroppedInputError(_explain(loss, job))
    return trace.conversation


def _rename_role(conversation: Conversation, old: str, new: str) -> Conversation:
    messages = [
        message | {"role": new} if message["role"] == old else message
        for message in conversation.messages
    ]
    return Conversation(messages, conversation.tools)


@dataclass(frozen=True)
class _Origin:
    """What a tag stands for."""

    kind: _Kind
    index: int  # in the request's tools if `kind` is "tool", and otherwise in its messages
    part: int | None = None  # in the message's content, if the tag stands for a text


class _Trace:
    """A conversation and a tagged copy of it, which shows what the template would leave out."""

    def __init__(self, job: RenderJob, template: ChatTemplate) -> None:
        self.conversation = Conversation(job.messages, job.tools)
        self._job = job
        self._template = template
        self._origins: dict[str, _Origin] = {}  # by tag
        self._changes: list[_Change] = []
        #: What the template leaves out of the tagged copy, in the order of the request.
        self.losses: list[_Origin] = []
        #: Whether the template raised on the tagged copy.
        self.raised = False

        messages = [self._tag_message(message, i) for i, message in enumerate(job.messages)]
        tools = job.tools
        if job.may_call_tools:
            tools = [self._tag_name(tool, _Origin("tool", i)) for i, tool in enumerate(tools)]
        self._tagged = Conversation(messages, tools)
        self._render_tagged()

    def rewrite(self, change: _Change) -> None:
        """Apply the same change to the conversation and to its tagged copy."""
        self._changes.append(change)
        self.conversation = change(self.conversation)
        self._tagged = change(self._tagged)
        self._render_tagged()

    def loses(self, kind: _Kind) -> bool:
        return any(origin.kind == kind for origin in self.losses)

    def find_real_loss(self) -> _Origin | None:
        """Return the first thing that the template leaves out of the real conversation."""
        suspects = self.losses
        if self.raised:
            suspects = [origin for origin in self._origins.values() if origin.part is not None]
        if not suspects:
            return None
        prompt = self._try_render(self.conversation)
        if prompt is None:
            return None  # rendering the chat will report the template's error
        # A name, which has no `part`, is lost if its tag was. A text is lost only if changing it
        # leaves the prompt as it is.
        for origin in suspects:
            if origin.part is None or self._try_render(self._with_other_text(origin)) == prompt:
                return origin
        return None

    def _with_other_text(self, origin: _Origin) -> Conversation:
        """Return the real conversation, but for the one text that `origin` stands for."""
        messages = list(self._job.messages)
        parts = list(messages[origin.index]["content"])
        assert origin.part is not None
        parts[origin.part] = text_part(_TAG_PREFIX)
        messages[origin.index] = messages[origin.index] | {"content": parts}
        conversation = Conversation(messages, self._job.tools)
        for change in self._changes:
            conversation = change(conversation)
        return conversation

    def _try_render(self, conversation: Conversation) -> str | None:
        """Return the prompt, or None if the template raises."""
        job = self._job
        try:
            return self._template.render(conversation, job.variables, job.add_generation_prompt)
        except Exception:  # a template is a program, and may raise anything
            return None

    def _render_tagged(self) -> None:
        """Set `losses` and `raised`."""
        prompt = self._try_render(self._tagged)
        self.losses = []
        self.raised = prompt is None
        if prompt is None:
            return
        written = set(_TAG.findall(prompt))
        if not written and "content" not in self._template.source:
            return  # by design, this template makes its prompt from variables alone
        self.losses = [origin for tag, origin in self._origins.items() if tag not in written]

    def _tag_message(self, message: Message, index: int) -> Message:
        tagged = dict(message)
        if "tool_calls" in message:
            origin = _Origin("call", index)
            tagged["tool_calls"] = [self._tag_name(call, origin) for call in message["tool_calls"]]
            if message["role"] == "assistant":
                # The text beside calls is the model's own aside. Like past reasoning, templates
                # may drop it on purpose, as Llama 3's and Mistral's do.
                return tagged
        kind: _Kind = "result" if message["role"] in ("tool", "function") else "message"
        tagged["content"] = [
            self._tag_part(part, _Origin(kind, index, part_index))
            for part_index, part in enumerate(message["content"])
        ]
        return tagged

    def _tag_part(self, part: dict[str, str], origin: _Origin) -> dict[str, str]:
        """Leave blank text as it is, and images too, whose placeholders `Media` counts."""
        text = part.get("text")
        if not text or text.isspace():
            return part
        return text_part(self._new_tag(origin))

    def _tag_name(self, tool_or_call: dict[str, Any], origin: _Origin) -> dict[str, Any]:
        function = tool_or_call["function"] | {"name": self._new_tag(origin)}
        return tool_or_call | {"function": function}

    def _new_tag(self, origin: _Origin) -> str:
        tag = f"{_TAG_PREFIX}{len(self._origins):08d}"
        self._origins[tag] = origin
        return tag


def _explain(loss: _Origin, job: RenderJob) -> str:
    """Say what the template would leave out, and what to do about it."""
    if loss.kind == "tool":
        what = f"tools[{loss.index}]"
    elif loss.kind == "call":
        what = f"a tool call of messages[{loss.index}]"
    else:
        role = job.messages[loss.index]["role"]
        what = f"the text of messages[{loss.index}], whose role is {role!r:.40}"

    is_assistants_call = loss.kind == "call" and job.messages[loss.index]["role"] == "assistant"
    could_be_inlined = is_assistants_call or loss.kind in ("tool", "result")
    if could_be_inlined and job.tool_format is None:
        return (
            f"it would leave out {what}, and it writes no tool calls in a format that is known "
            "here. Do without tools, or start the server with --tool-format."
        )
    return f"it would leave out {what}. Remove that, or move it to a message that is written."
