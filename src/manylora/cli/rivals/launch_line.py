"""A command line in manylora's own flags, translated from vLLM's, SGLang's or LoRAX's."""

from dataclasses import dataclass, field


@dataclass
class LaunchLine:
    """The translated flags, and what else the original ones have asked for."""

    given: set[str]  # the full names of all flags on the original line
    model: str | None = None
    flags: list[str] = field(default_factory=list)  # each is `--switch` or `--flag=value`
    defaults: list[str] = field(default_factory=list)  # the same, but `flags` win over them
    environment: dict[str, str] = field(default_factory=dict)  # variables to set
    notes: list[str] = field(default_factory=list)  # for the log
    warnings: list[str] = field(default_factory=list)

    def add(self, flag: str, value: object) -> None:
        self.flags.append(f"{flag}={value}")

    def values(self, flag: str) -> list[str]:
        """The values that have been added for one of our flags, in order.

        Some translations depend on them: a rival's expert-parallel size must be 1 or equal `--tp`.
        """
        return [each.partition("=")[2] for each in self.flags if each.startswith(f"{flag}=")]

    def switch(self, flag: str, on: bool) -> None:
        self.flags.append(flag if on else "--no-" + flag.removeprefix("--"))

    def arguments(self) -> list[str]:
        """The words for typer, to which the last value of a flag counts."""
        words = [*self.defaults, *self.flags]
        if self.model:
            words += ["--", self.model]
        return words
