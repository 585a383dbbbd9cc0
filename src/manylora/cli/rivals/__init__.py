"""Lets `manylora serve` take the flags of its *rivals*: SGLang, vLLM and LoRAX.

`command.py` has a command line rewritten into our own flags before typer sees it. `translate.py`
does that, with a rule for each flag from `table.py` or `missing_flags.toml`.
"""
