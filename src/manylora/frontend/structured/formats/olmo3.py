"""Olmo 3's calls, which are written as in Python, one a line.

<function_calls>weather(city="Oslo")
time(zone="CET")</function_calls>
"""

from manylora.frontend.structured.python_calls import PythonCalls

CALLS = "<function_calls>"
END_CALLS = "</function_calls>"


class Olmo3Calls(PythonCalls):
    name = "olmo3"
    rival_names = ("olmo3",)
    openers = (CALLS,)
    closer = END_CALLS
    markers = (CALLS, END_CALLS)
    separator = "\n"

    def recognizes(self, template: str) -> bool:
        """Whether the source of a chat template shows this format.

        The tags alone do not tell: Olmo 3 Think's templates have them, but take no tools or calls.
        """
        return CALLS in template and "<functions>" in template and "tool_calls" in template


FORMATS = [Olmo3Calls()]
