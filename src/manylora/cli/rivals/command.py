"""The hook by which typer gets a translated command line.

The *rivals* are vLLM, SGLang and LoRAX, whose flags `translate` turns into manylora's.
"""

import os
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand

from manylora.cli.rivals.effects import to, turns_on
from manylora.cli.rivals.rule import Rule
from manylora.cli.rivals.translate import translate


class TranslatingCommand(TyperCommand):
    """A command that also takes the rivals' flags. Its context's `obj` is the `LaunchLine`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Translate the flags, and set the environment variables that some of them stand for.

        The translation is kept in `ctx.obj`, from which `serve` logs its notes and warnings.
        """
        if {"-h", "--help"} & set(args):
            return super().parse_args(ctx, ["--help"])
        try:
            line = translate(args, self._our_rules())
        except BadParameter as error:
            error.ctx = ctx  # so that typer adds its line that points to --help
            raise
        ctx.obj = line
        os.environ.update(line.environment)
        return super().parse_args(ctx, line.arguments())

    def _our_rules(self) -> dict[str, Rule]:
        """A rule for each of the command's own flags, which hands the flag on unchanged."""
        rules = {}
        for option in self.params:
            flag = option.opts[0]
            if not flag.startswith("--"):  # the argument MODEL
                continue
            if getattr(option, "secondary_opts", None):  # it has a --no- form
                rules[flag] = Rule("switch", turns_on(flag))
            else:
                rules[flag] = Rule("value", to(flag), repeats=option.multiple)
        return rules
