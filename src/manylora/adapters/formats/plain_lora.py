"""Keeps adapters to plain LoRA on a model that runs transformers' own code.

Its norms and experts are out of an adapter's reach, and its checkpoint's names and orientation are
known only to transformers, so nothing can be derived from the base's weights either.
"""

from manylora.adapters.formats.advice import MERGE
from manylora.adapters.formats.config import Config
from manylora.spec.errors import AdapterError

#: PEFT puts these into a classifier's `modules_to_save`, whether or not the model has them.
_CLASSIFIER_MODULES = ("score", "classifier", "pre_classifier")


def refuse_other_forms(config: Config) -> None:
    saved_modules = set(config.modules_to_save or ()).difference(_CLASSIFIER_MODULES)
    for is_used, form in (
        (config.use_dora, "DoRA"),
        (config.lora_bias, "lora_bias"),
        (config.residual, f"init_lora_weights={config.residual!r}"),
        (config.alora_invocation_tokens, "activated LoRA"),
        (saved_modules, "modules_to_save"),
        (config.trainable_token_indices, "trainable_token_indices"),
        (config.target_parameters, "target_parameters"),
    ):
        if is_used:
            raise not_plain_error(f"the adapter uses {form}")


def not_plain_error(found: str) -> AdapterError:
    """The refusal, also for what only an adapter's tensors show. `found` starts its sentence."""
    return AdapterError(
        f"{found}, but --model-impl transformers serves only plain LoRA, on the embedding and on "
        f"linear layers that every token goes through. {MERGE}"
    )
