"""LFM2's calls, which are a Python list.

<|tool_call_start|>[weather(city='Oslo'), time(zone='CET')]<|tool_call_end|>
"""

from manylora.frontend.structured.python_calls import PythonCalls

CALLS = "<|tool_call_start|>"
END_CALLS = "<|tool_call_end|>"
# The first templates write no calls, and show the format only by how they list the tools.
_TOOL_LISTS = ("<|tool_list_start|>", '"List of tools: ["')


class Lfm2Calls(PythonCalls):
    name = "lfm2"
    rival_names = ("lfm2",)
    openers = (CALLS,)
    closer = END_CALLS
    markers = (CALLS, END_CALLS)
    brackets = ("[", "]")
    separator = ", "

    def recognizes(self, template: str) -> bool:
        return any(sign in template for sign in (CALLS, *_TOOL_LISTS))


FORMATS = [Lfm2Calls()]
