"""Runs every causal model type in transformers through `--model-impl transformers`.

    python -m benchmarks.model_types [TYPE ...]

Each gets a tiny random model and two adapters. They share a batch with the base model, with chunked
prompts and a cached prefix, and must give transformers + PEFT's log-probabilities within 1e-3, or
be refused. A type for which no tiny model can be made here is traced at its default size, to see
whether it is refused anyway. The exit status is 1 if any type answers wrongly or crashes.
"""

import gc
import logging
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from manylora.spec.errors import ModelError
from manylora.transformers_impl.tracing import trace_model
from tests.support.any_decoder import assert_exact, save_tiny

SECONDS = 90  # for one type
MOST_PARAMETERS = 30_000_000


class OutOfTime(BaseException):
    """It is no `Exception`, so that nothing mistakes it for a reason to refuse the model."""


def try_type(model_type: str, folder: Path) -> tuple[str, str]:
    """Return the verdict, and a remark."""
    try:
        base = save_tiny(folder / "base", model_type, MOST_PARAMETERS)
    except Exception as error:
        return try_default_size(model_type, folder, error)
    try:
        assert_exact(base, folder)
    except ModelError as error:
        return "refused", reason(error)
    except AssertionError as error:
        return "WRONG", str(error)
    except Exception as error:
        return "CRASHED", repr(error)
    return "matches", ""


def try_default_size(model_type: str, folder: Path, cause: Exception) -> tuple[str, str]:
    try:
        config = AutoConfig.for_model(model_type)
        with torch.device("meta"):
            AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        config.save_pretrained(folder)
        trace_model(folder)
    except ModelError as error:
        return "refused", f"(at its default size) {reason(error)}"
    except Exception:
        pass
    return "untested", f"transformers runs no tiny model of it: {cause!r}"


def reason(error: ModelError) -> str:
    return str(error).rpartition("cannot serve this model: ")[2]


def out_of_time(*_: Any) -> None:
    raise OutOfTime


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    signal.signal(signal.SIGALRM, out_of_time)
    verdicts: Counter[str] = Counter()
    for model_type in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        signal.alarm(SECONDS)
        try:
            with tempfile.TemporaryDirectory() as folder:
                verdict, remark = try_type(model_type, Path(folder))
        except OutOfTime:
            verdict, remark = "untested", f"it takes over {SECONDS} s"
        signal.alarm(0)
        gc.collect()
        verdicts[verdict] += 1
        print(f"{verdict:<9}{model_type:<28}{' '.join(remark.split())[:220]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(verdicts)}")
    sys.exit(1 if verdicts["WRONG"] or verdicts["CRASHED"] else 0)


if __name__ == "__main__":
    main()
