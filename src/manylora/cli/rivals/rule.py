"""How one flag on a command line is read, and what it does to the translated line.

The *translated line* collects manylora's own flags, in place of those of the *rivals*: vLLM, SGLang
and LoRAX.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from manylora.cli.rivals.launch_line import LaunchLine

#: It is called for each value of a flag, with the line, the flag's full name and that value.
#: A switch's value is a bool, and any other is text. It refuses by raising `BadParameter`.
Effect = Callable[[LaunchLine, str, Any], None]

#: What follows a flag: at most "true" or "false"; one value; one or more; any number.
Takes = Literal["switch", "value", "list", "any"]


class Rule(NamedTuple):
    """The rule for one flag, or for several that mean the same.

    Each rival's field has its names for the flag, with spaces between them. Only a short flag is
    written with its dash, and a `*` at the end stands for any ending.
    """

    takes: Takes
    effect: Effect
    sglang: str = ""
    vllm: str = ""
    lorax: str = ""
    both: str = ""  # SGLang and vLLM
    repeats: bool = False  # it takes one value at a time on a line, and a list in a config file

    def names(self) -> dict[str, set[str]]:
        """Each name as it is typed, with the rivals that have it."""
        by_rival = {
            "SGLang": f"{self.sglang} {self.both}",
            "vLLM": f"{self.vllm} {self.both}",
            "LoRAX": self.lorax,
        }
        rivals: dict[str, set[str]] = {}
        for rival, names in by_rival.items():
            for name in names.split():
                flag = name if name.startswith("-") else f"--{name}"
                rivals.setdefault(flag, set()).add(rival)
        return rivals
