"""The hook by which typer gets a translated line."""

import os
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand

from manylora.cli.rivals.effects import to, turns_on
from manylora.cli.rivals.table import Row
from manylora.cli.rivals.translate import translate


class Translating(TyperCommand):
    """The command finds the `Line` in its context's `obj`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if {"-h", "--help"} & set(args):
            return super().parse_args(ctx, ["--help"])
        ours = {}
        for option in self.params:
            if (flag := option.opts[0]).startswith("--"):
                if getattr(option, "secondary_opts", None):
                    ours[flag] = Row("switch", turns_on(flag))
                else:
                    ours[flag] = Row("value", to(flag), repeats=option.multiple)
        try:
            ctx.obj = line = translate(args, ours)
        except BadParameter as error:
            error.ctx = ctx  # for the line that points to --help
            raise
        os.environ.update(line.environment)
        return super().parse_args(ctx, line.arguments())
