"""The flags of every command that answers requests: how text is read, and the limits."""

from functools import partial

from typer import BadParameter, Option

from manylora.cli.flags import flags_of, one_of, size, with_flags
from manylora.frontend.structured.formats import REASONING_OPTIONS, TOOL_OPTIONS
from manylora.spec.errors import ManyloraError
from manylora.spec.options import Quotas, TextOptions, read_chat_template


def _chat_template(text: str) -> str:
    try:
        return read_chat_template(text)
    except ManyloraError as error:
        raise BadParameter(str(error)) from error


_read_text_options = flags_of(
    TextOptions,
    tokenizer=Option(metavar="PATH", help="A folder or a hub id, if not the model's."),
    chat_template=Option(metavar="FILE", parser=_chat_template, help="In place of the model's."),
    chat_template_kwargs=Option(
        metavar="JSON", help="Variables for the chat template. A request's own win."
    ),
    tool_format=Option(
        metavar="NAME",
        parser=partial(one_of, TOOL_OPTIONS),
        help=f"Of tool calls: {', '.join(TOOL_OPTIONS)}.",
    ),
    reasoning=Option(
        metavar="NAME",
        parser=partial(one_of, REASONING_OPTIONS),
        help=f"How thinking is marked: {', '.join(REASONING_OPTIONS)}.",
    ),
    truncate_prompts=Option(help="Cut a prompt that is too long, and do not refuse it."),
    image_hosts=Option("--image-host", metavar="HOST", help="Images may come from it. Repeatable."),
)

_read_quotas = flags_of(
    Quotas,
    max_body_size=Option(metavar="SIZE", parser=size, help="The largest JSON body."),
    max_upload_size=Option(metavar="SIZE", parser=size, help="The largest uploaded adapter."),
    max_json_depth=Option(metavar="N", help="Most levels of nesting in a body."),
    max_n=Option(metavar="N", help="Most samples of one prompt."),
    max_prompts=Option(metavar="N", help="Most prompts in one request."),
    max_stops=Option(metavar="N", help="Most stop strings."),
    max_logprobs=Option(metavar="N", help="Most alternatives at one position."),
    max_prompt_len=Option(metavar="N", help="Most tokens in a prompt.", show_default="the context"),
    max_schema_size=Option(
        metavar="N", help="Most characters in a schema, regex, grammar or list of choices."
    ),
    max_compile_seconds=Option(metavar="S", help="Most processor time to compile a grammar."),
    max_template_seconds=Option(metavar="S", help="Most processor time to render a chat."),
    max_queued=Option(
        metavar="N",
        help="Most sequences that wait for their first token. As many more may wait for adapters "
        "that have few waiting.",
    ),
    max_images=Option(metavar="N", help="Most pictures and videos in a prompt."),
    max_frames=Option(metavar="N", help="Most frames in a prompt's videos together."),
    max_image_size=Option(metavar="SIZE", parser=size, help="The largest image file."),
    max_image_pixels=Option(metavar="N", help="Most pixels in one picture or frame."),
    max_prompt_pixels=Option(metavar="N", help="Most pixels in a prompt's pictures and frames."),
    max_fetch_size=Option(metavar="SIZE", parser=size, help="Most bytes from a prompt's URLs."),
    max_fetch_seconds=Option(metavar="S", help="Most time to fetch a prompt's URLs."),
    max_image_redirects=Option(metavar="N", help="Most redirects of one image URL."),
)

#: Decorators that give a command these flags in place of `text: TextOptions` and `quotas: Quotas`.
with_text_flags = with_flags("text", _read_text_options)
with_quota_flags = with_flags("quotas", _read_quotas)
