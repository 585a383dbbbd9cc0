"""The strings with which models mark their reasoning and their tool calls."""

from typing import Literal

THINK = "<think>"
END_THINK = "</think>"

HERMES = "<tool_call>"
END_HERMES = "</tool_call>"

MISTRAL = "[TOOL_CALLS]"
MISTRAL_ID = "[CALL_ID]"
MISTRAL_ARGS = "[ARGS]"

# Llama 3 may leave this marker out, so no harm is done if it is skipped as a special token.
LLAMA = "<|python_tag|>"

#: How a model writes a tool call. Mistral's older models write a JSON list ("mistral"), and the
#: newer ones `name[ARGS]{...}` ("mistral_args").
ToolFormat = Literal["hermes", "llama3", "mistral", "mistral_args"]
