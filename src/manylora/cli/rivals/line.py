"""A launch line in our own flags, as it is put together."""

from dataclasses import dataclass, field


@dataclass
class Line:
    given: set[str]  # the full names of all flags on the original line
    model: str | None = None
    flags: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)  # flags that give way to those
    environment: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # for the log
    warnings: list[str] = field(default_factory=list)

    def add(self, flag: str, value: object) -> None:
        self.flags.append(f"{flag}={value}")

    def values(self, flag: str) -> list[str]:
        return [each.partition("=")[2] for each in self.flags if each.startswith(f"{flag}=")]

    def switch(self, flag: str, on: bool) -> None:
        self.flags.append(flag if on else "--no-" + flag.removeprefix("--"))

    def arguments(self) -> list[str]:
        return [*self.defaults, *self.flags, *(["--", self.model] if self.model else [])]
