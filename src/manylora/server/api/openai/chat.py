"""The messages, tools and template options of a chat request, to the frontend's `Chat`.

OpenAI's deprecated `functions` and `function_call` become `tools` and `tool_choice` here.
"""

from typing import Any, Literal

from manylora.frontend.query import Chat
from manylora.server.api.field_table import IMAGE_FIELDS, MESSAGE_FIELDS
from manylora.server.api.fields import refuse_fields
from manylora.server.api.openai.schema import ChatBody, ToolChoice
from manylora.spec.errors import RequestError

MAX_MESSAGE_PARTS = 2**16  # content parts and tool calls, in all messages together

ToolMode = Literal["none", "auto", "required"]


def read_chat(body: ChatBody) -> Chat:
    continues = body.continue_final_message
    opens_turn = not continues if body.add_generation_prompt is None else body.add_generation_prompt
    if opens_turn and continues:
        raise RequestError(
            "add_generation_prompt and continue_final_message cannot both be true.",
            "continue_final_message",
        )

    variables = body.chat_template_kwargs
    if body.reasoning_effort:
        effort = body.reasoning_effort
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables

    tools = _tools(body)
    choice = _tool_choice(body)
    mode, callable_names = _mode_and_names(choice)
    if mode == "required" and not tools:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    # A named function is called once, and the deprecated form of a reply holds only one call.
    names_function = isinstance(choice, ToolChoice) and choice.type == "function"
    single_call = names_function or bool(body.functions)

    _check_messages(body.messages)
    return Chat(
        body.messages,
        add_generation_prompt=opens_turn,
        continue_final_message=continues,
        variables=variables,
        tools=tools,
        tool_choice=mode,
        callable_tools=callable_names,
        parallel_tool_calls=body.parallel_tool_calls and not single_call,
        separate_reasoning=body.separate_reasoning,
    )


def _tools(body: ChatBody) -> list[dict[str, Any]]:
    if body.functions and body.tools:
        raise RequestError("give tools or functions, not both.", "functions")
    if any(tool.get("type") == "custom" for tool in body.tools):
        raise _custom_tool("tools")
    return body.tools or [{"type": "function", "function": each} for each in body.functions]


def _tool_choice(body: ChatBody) -> ToolMode | ToolChoice:
    """`tool_choice`, or what `function_call` says in its place."""
    # These are OpenAI's defaults, with functions and without, so they count as not set.
    if body.function_call == "auto" or (body.function_call == "none" and not body.functions):
        return body.tool_choice
    if body.tool_choice != "auto":
        raise RequestError("give tool_choice or function_call, not both.", "function_call")
    if body.function_call == "none":
        return "none"
    return ToolChoice(function=body.function_call)


def _mode_and_names(choice: ToolMode | ToolChoice) -> tuple[ToolMode, list[str] | None]:
    """Whether the answer may or must call a tool, and which tools, if not all of them."""
    if isinstance(choice, str):
        return choice, None
    if choice.type == "custom":
        raise _custom_tool("tool_choice")
    if choice.type == "function" and choice.function is not None:
        return "required", [choice.function["name"]]
    if choice.type == "allowed_tools" and choice.allowed_tools is not None:
        names = [_allowed_name(tool) for tool in choice.allowed_tools.tools]
        if names:
            return choice.allowed_tools.mode, names
        if choice.allowed_tools.mode == "required":
            raise RequestError("tool_choice asks for a call, but allows no tool.", "tool_choice")
        return "none", None
    raise RequestError(f"tool_choice needs the field {choice.type}.", "tool_choice")


def _allowed_name(tool: dict[str, Any]) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise RequestError(
        'each allowed tool must be like {"type": "function", "function": {"name": "..."}}.',
        "tool_choice",
    )


def _custom_tool(param: str) -> RequestError:
    return RequestError(
        "custom tools are not supported; use a function with one string parameter.", param
    )


def _check_messages(messages: list[dict[str, Any]]) -> None:
    """Refuse too many parts, and the fields of messages and images that would be lost.

    The frontend checks the rest, since the library's messages need that too.
    """
    part_count = 0
    for index, message in enumerate(messages):
        refuse_fields(message, MESSAGE_FIELDS, f"messages[{index}].")
        parts = _list_or_empty(message.get("content"))
        part_count += len(parts) + len(_list_or_empty(message.get("tool_calls")))
        if part_count > MAX_MESSAGE_PARTS:
            raise RequestError(
                f"the messages have more than {MAX_MESSAGE_PARTS} content parts and tool calls.",
                "messages",
            )
        for part_index, part in enumerate(parts):
            if isinstance(part, dict) and isinstance(part.get("image_url"), dict):
                prefix = f"messages[{index}].content[{part_index}].image_url."
                refuse_fields(part["image_url"], IMAGE_FIELDS, prefix)


def _list_or_empty(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
