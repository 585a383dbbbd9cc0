"""A tiny model of any type in transformers, and its test through `--model-impl transformers`."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from tests.support.checks import TOLERANCE, expected, prompt
from tests.support.local import Local
from tests.support.tiny import Oracle, make_peft

# Each value replaces the defaults of the fields with these names.
_TINY_FIELDS = (
    (300, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim embed_dim"),
    (96, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim dff ffn_hidden_size n_inner"),
    (96, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (4, "encoder_attention_heads"),
    (2, "num_key_value_heads"),
    (16, "head_dim kv_channels hidden_size_per_layer_input"),
    (32, "kv_lora_rank q_lora_rank global_head_dim"),
    (8, "qk_rope_head_dim rotary_dim"),
    (16, "qk_nope_head_dim v_head_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace"),
    (0, "num_kv_shared_layers"),
    (256, "max_position_embeddings n_positions"),
    (19, "sliding_window"),
    (32, "attention_chunk_size"),
    (1, "bos_token_id pad_token_id"),
    (2, "eos_token_id"),
    (True, "is_decoder"),
)
_TINY = {name: value for value, names in _TINY_FIELDS for name in names.split()}
# What some types need besides, where their defaults do not run or do not suit those sizes.
_BY_TYPE = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "longcat_flash": {"head_dim": 8},
}


def tiny_fields(default):
    """The arguments that make a config like this one tiny, its sub-configs too."""
    fields = {name: _TINY[name] for name in vars(default) if name in _TINY}
    if "qk_rope_head_dim" in fields:  # latent attention has a key for each query head
        fields["num_key_value_heads"] = 4
        fields.pop("head_dim", None)
    for name, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = tiny_fields(value) | {"model_type": value.model_type}
    return fields


def save_tiny(folder, model_type, most_parameters=10**8, **changes):
    """Its weights are large enough that every part, attention above all, shows in the logits."""
    fields = tiny_fields(AutoConfig.for_model(model_type)) | _BY_TYPE.get(model_type, {})
    config = AutoConfig.for_model(model_type, **fields | changes)
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config)
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    assert size <= most_parameters, f"it still has {size} parameters"

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5)
        else:
            parameter.data += 0.2 * torch.randn_like(parameter)
    embedding = model.get_input_embeddings()
    if getattr(embedding, "padding_idx", None) is not None:
        embedding.weight.data[embedding.padding_idx] = 0  # some types do this as they are loaded
    with torch.no_grad():
        assert model(input_ids=torch.tensor([prompt(40)]), use_cache=False).logits.isfinite().all()
    model.save_pretrained(folder)
    if model.config.model_type != config.model_type:  # it has kept only its text model's config
        config.save_pretrained(folder)
    return Path(folder)


class TrainedOracle(Oracle):
    """PEFT's model as it was saved. On reloading, PEFT drops some tensors for a few model types."""

    def __init__(self, folder, base, **config):
        self.folder = folder
        self.model = make_peft(base, **config).eval()
        self.model.save_pretrained(folder)


def save_adapters(folder, base, traced):
    """One on every linear layer that takes LoRA, and one of another rank on a few and both ends."""
    paths = [linear.path for linear in traced.linears]
    few = [*paths[::3], traced.embedding_path, traced.head.path]
    return [
        TrainedOracle(folder / "all", base, seed=1, r=8, target_modules=paths),
        TrainedOracle(folder / "few", base, seed=2, r=19, lora_alpha=10, target_modules=few),
    ]


def assert_exact(base, folder, **settings):
    """The base and two adapters share steps, with chunked prompts and then a cached prefix."""
    settings = {"max_num_batched_tokens": 48, "max_num_seqs": 8} | settings
    local = Local(base, model_impl="transformers", **settings)
    adapters = [None, *save_adapters(folder, base, local.model.traced)]
    digests = [adapter and local.load(adapter.folder) for adapter in adapters]
    answers = [[] for _ in adapters]
    for tokens in (prompt(70), prompt(3), prompt(70) + prompt(5)):
        for digest, of_adapter in zip(digests, answers, strict=True):
            of_adapter.append(local.submit(tokens, digest, max_tokens=4, logprobs=5))
        if len(tokens) == 3:
            local.run()
    local.run()

    plain = Oracle(base)
    for adapter, of_adapter in zip(adapters, answers, strict=True):
        difference = max(distance(answer, adapter or plain) for answer in of_adapter)
        assert difference < TOLERANCE, f"off by {difference:.4f}"
        assert of_adapter[-1].outputs[0].cached_tokens == 64
        assert not adapter or distance(of_adapter[0], plain) > 10 * TOLERANCE, "it changes little"
    return local


def distance(answer, oracle):
    """The largest difference among the likeliest tokens' log-probabilities."""
    assert answer.outputs[-1].failure is None
    ids = torch.tensor([output.logprob.top_ids for output in answer.outputs])
    ours = torch.tensor([output.logprob.top_values for output in answer.outputs])
    return (expected(answer, oracle).gather(1, ids) - ours).abs().max().item()
