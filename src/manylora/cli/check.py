"""`manylora check`: whether an adapter loads on a model, and what it holds and costs."""

from contextlib import closing
from typing import Annotated

import typer
from typer import Argument, Option

from manylora.spec.errors import ManyloraError, ModelError
from manylora.spec.settings import ITEM_BYTES, Settings


def check(
    model: Annotated[str, Argument(metavar="MODEL", help="The base model: a folder or a hub id.")],
    adapter: Annotated[str, Argument(metavar="ADAPTER", help="A folder, a hub id or s3://.")],
    dtype: Annotated[
        str, Option(help="auto (as on a GPU), float32, bfloat16 or float16.")
    ] = "auto",
    model_impl: Annotated[str, Option(help="auto or transformers, as for serve.")] = "auto",
) -> None:
    """Say what an adapter holds and costs, without the base's weights. Exits with 1 if refused."""
    if dtype not in ("auto", *ITEM_BYTES):
        raise typer.BadParameter(f"choose auto, {', '.join(ITEM_BYTES)}.", param_hint="--dtype")
    try:
        lines = _examine(Settings(model=model, model_impl=model_impl), adapter, dtype)
    except ModelError as error:
        print(f"{'Model':<7}cannot be served: {error}")
        raise typer.Exit(1) from error
    except ManyloraError as error:
        print(f"{'Loads':<7}no: {error}")
        raise typer.Exit(1) from error
    for label, line in lines:
        print(f"{label:<7}{line}")


def _examine(settings: Settings, source: str, dtype: str) -> list[tuple[str, str]]:
    """Return the report as labels and lines. Raises what loading the adapter would."""
    # These import torch, which would slow down `--help` and every other command.
    from manylora.adapters.formats.peft import read_files
    from manylora.adapters.formats.saved import SavedAdapter
    from manylora.adapters.report import report
    from manylora.frontend.base_model import Base
    from manylora.frontend.text.adapter_tokenizers import AdapterTokenizers
    from manylora.frontend.text.tokenizer import load_tokenizer

    base = Base(settings)
    if dtype == "auto":
        dtype = base.spec.gpu_dtype
    config, tensors, text_files = read_files(source)  # the last are its tokenizer and templates
    adapter = SavedAdapter(config, tensors, base.spec, settings.model)
    lines = list(report(adapter, text_files, dtype))
    if text_files:
        tokenizer = load_tokenizer(base.folder)
        tokenizers = AdapterTokenizers(base.folder, tokenizer, base.spec.vocab, base.end_tokens)
        with closing(tokenizers):
            tokenizers.check(text_files)
    return lines
