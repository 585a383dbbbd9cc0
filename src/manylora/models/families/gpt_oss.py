"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from manylora.models.config import ModelConfig
from manylora.models.families.llama import LlamaLayer
from manylora.models.family import Family
from manylora.spec.model import ClampedSwiGLU, LayerSpec, ModelSpec
from manylora.spec.model.names import TensorNames

NAMES = TensorNames(
    renames=(
        (r"\.mlp\.router\.(linear\.)?", ".mlp.gate."),
        # Unsloth's 4-bit model has a module for each expert, and its adapters name those.
        (r"\.experts\.(gate_up|down)_projs\.(\d+)\.", r".experts.\2.\1_proj."),
        (r"\.attn\.", ".self_attn."),  # as Tinker's adapters have it
    ),
    # A stack is one tensor with a matrix of each expert.
    transposed_stacks=True,  # it is [experts, inputs, outputs]
    interleaved_stacks=True,  # the outputs of gate and up alternate
)
DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def read_config(config: ModelConfig) -> ModelSpec:
    if config.get("rope_parameters") is None:
        config["rope_parameters"] = DEFAULT_ROPE  # a `rope_scaling` still wins over it
    attention = config.attention(sinks=True, **config.attention_biases())
    experts = config.experts(
        "num_local_experts",
        "intermediate_size",
        function=ClampedSwiGLU(config.number("swiglu_alpha"), config.number("swiglu_limit")),
        linear_bias=True,
    )
    attentions = config.with_windows(attention, lambda index: index % 2 == 0)
    layers = [LayerSpec(attention=each, mlp=experts) for each in attentions]
    return config.model(layers, names=NAMES)


FAMILIES = [
    Family(
        model_type="gpt_oss",
        architecture="GptOssForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "head_dim": 64,
            "num_key_value_heads": 8,
            "attention_bias": True,
            "sliding_window": 128,
            "rope_theta": 150000.0,
            "rms_norm_eps": 1e-5,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
        },
        read_config=read_config,
        layer=LlamaLayer,
    )
]
