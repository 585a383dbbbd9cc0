"""Every flag of a rival that `manylora serve` takes."""

from typing import Literal, NamedTuple

from manylora.cli.rivals import effects as do
from manylora.cli.rivals.effects import choice, differs, no_effect, refused, to, turns_off, turns_on

Takes = Literal["switch", "value", "list", "any"]


class Row(NamedTuple):
    """Names have no dashes in front, but for the one of a short flag. A last `*` is any ending."""

    takes: Takes
    effect: do.Effect
    sglang: str = ""
    vllm: str = ""
    lorax: str = ""
    both: str = ""  # SGLang and vLLM
    repeats: bool = False  # takes one value at a time on a line, and a list in a file

    def names(self) -> dict[str, set[str]]:
        """Each flag, with the rivals that have it."""
        owners: dict[str, set[str]] = {}
        columns = f"{self.sglang} {self.both}", f"{self.vllm} {self.both}", self.lorax
        for rival, column in zip(("SGLang", "vLLM", "LoRAX"), columns, strict=True):
            for name in column.split():
                owners.setdefault(name if name[0] == "-" else f"--{name}", set()).add(rival)
        return owners


_ALWAYS = no_effect("it is always on")
_POOL = no_effect("adapters of any rank and number share one pool with the KV cache")
_TUNING = no_effect("there is nothing of the kind to tune")
_WHOLE = do.warning("every tensor of every adapter is applied, whatever the list")

# fmt: off
TABLE = (
    # The model and its adapters
    Row("value", do.model, sglang="model-path", both="model", lorax="model-id"),
    Row("value", do.revision, both="revision", lorax="revision"),
    Row("list", to("--served-model-name"), both="served-model-name"),
    Row("list", do.adapter, sglang="lora-paths", vllm="lora-modules"),
    Row("list", do.adapter_id, lorax="preloaded-adapter-ids"),
    Row("value", do.adapter_id, lorax="adapter-id"),
    Row("value", do.download_dir, both="download-dir"),
    Row("value", to("--tokenizer"), sglang="tokenizer-path"),
    Row("value", to("--seed"), sglang="random-seed"),
    Row("value", choice({"auto safetensors": "--load-format=auto", "dummy": "--load-format=dummy"}),
        both="load-format"),
    Row("value", choice({"auto": "--dtype=auto", "bfloat16": "--dtype=bfloat16",
                         "float16 half": "--dtype=float16", "float32 float": "--dtype=float32"}),
        both="dtype", lorax="dtype"),
    Row("value", choice({"fp8 w8a8_fp8": "--quantization=fp8",
                         "gptq gptq_marlin": "--quantization=gptq",
                         "awq awq_marlin": "--quantization=awq",
                         "compressed-tensors": "--quantization=compressed-tensors",
                         "bitsandbytes bitsandbytes-nf4": "--quantization=bitsandbytes"}),
        both="quantization", vllm="-q", lorax="quantize"),
    Row("value", choice({"auto": "--kv-cache-dtype=auto", "fp8 fp8_e4m3": "--kv-cache-dtype=fp8"}),
        both="kv-cache-dtype"),
    Row("switch", no_effect("no code from a model's folder runs"),
        both="trust-remote-code", lorax="trust-remote-code"),
    Row("value", refused("each request names its own adapter"), vllm="default-mm-loras"),
    Row("list", to("--image-host"), vllm="allowed-media-domains"),
    # Address and keys
    Row("value", to("--host"), both="host", lorax="hostname"),
    Row("value", to("--port"), both="port", lorax="port -p"),
    Row("list", to("--api-key"), both="api-key"),
    # Devices, memory and scheduling
    Row("value", to("--tp"),
        sglang="tp-size", both="tensor-parallel-size", vllm="-tp", lorax="num-shard"),
    Row("value", to("--dp"), sglang="dp-size", both="data-parallel-size", vllm="-dp"),
    Row("value", refused("pipeline parallelism is not supported; use --tp", "1"),
        sglang="pp-size", both="pipeline-parallel-size", vllm="-pp"),
    Row("value", do.expert_ranks, sglang="ep-size"),
    Row("value", to("--memory-fraction"),
        vllm="gpu-memory-utilization", lorax="cuda-memory-fraction"),
    Row("value", differs(to("--memory-fraction"), "covers activations too"),
        sglang="mem-fraction-static"),
    Row("value", differs(to("--pool-size", do.count), "is shared with the adapters"),
        vllm="kv-cache-memory-bytes"),
    Row("value", to("--pool-tokens", do.count), lorax="max-batch-total-tokens"),
    Row("value", do.total_tokens, sglang="max-total-tokens", lorax="max-total-tokens"),
    Row("value", do.context, sglang="context-length", vllm="max-model-len"),
    Row("value", to("--max-prompt-len"), lorax="max-input-length"),
    Row("value", to("--max-num-seqs"), sglang="max-running-requests"),
    Row("value", to("--max-queued"), sglang="max-queued-requests", vllm="max-num-queued-reqs"),
    Row("value", differs(do.concurrent_requests, "lets that many run, and as many again wait"),
        lorax="max-concurrent-requests"),
    Row("value", do.step_tokens, sglang="chunked-prefill-size max-prefill-tokens",
        vllm="max-num-batched-tokens", lorax="max-batch-prefill-tokens"),
    Row("switch", turns_on("--prefix-caching"),
        vllm="enable-prefix-caching", lorax="prefix-caching"),
    Row("switch", turns_off("--prefix-caching"), sglang="disable-radix-cache"),
    Row("switch", turns_off("--graphs"), vllm="enforce-eager", lorax="eager",
        sglang="disable-cuda-graph disable-decode-cuda-graph disable-prefill-cuda-graph"),
    Row("switch", do.priority, sglang="enable-priority-scheduling"),
    Row("switch", do.low_values_first, sglang="schedule-low-priority-values-first"),
    Row("value", choice({"fcfs": "", "priority": "--priority=low_first"}),
        vllm="scheduling-policy"),
    # Requests and replies
    Row("value", to("--chat-template-kwargs"), both="default-chat-template-kwargs"),
    Row("value", choice({"auto": "--tool-format=auto", "hermes qwen qwen25": "--tool-format=hermes",
                         "llama3 llama3_json": "--tool-format=llama3",
                         "mistral": "--tool-format=mistral"}),
        both="tool-call-parser"),
    Row("value", choice({"auto": "--reasoning=auto",
                         "deepseek-r1 deepseek_r1 qwen3 qwen3-thinking": "--reasoning=think"}),
        both="reasoning-parser"),
    Row("value", choice({"model": "--model-sampling", "openai": "--no-model-sampling"}),
        sglang="sampling-defaults"),
    Row("value", choice({"auto": "--model-sampling", "vllm": "--no-model-sampling"}),
        vllm="generation-config"),
    Row("value", do.generation_config, vllm="override-generation-config"),
    Row("switch", turns_on("--incremental-streaming"), sglang="incremental-streaming-output"),
    Row("switch", turns_on("--truncate-prompts"), sglang="allow-auto-truncate"),
    Row("switch", turns_on("--tokens-as-ids"), vllm="return-tokens-as-token-ids"),
    Row("switch", turns_on("--always-usage"), vllm="enable-force-include-usage"),
    Row("switch", turns_on("--log-requests"), vllm="enable-log-requests"),
    Row("value", choice({"trace debug info": "", "warning error critical": "--no-log-requests"}),
        vllm="uvicorn-log-level"),
    # No effect
    Row("switch", _ALWAYS, both="enable-lora",
        sglang="enable-lora-overlap-loading lora-strict-loading enable-metrics enable-cache-report",
        vllm="enable-lora-embedding-modules enable-auto-tool-choice enable-prompt-tokens-details "
             "enable-chunked-prefill enable-tower-connector-lora"),
    Row("value", _POOL, both="max-lora-rank",
        sglang="max-device-loras max-loras-per-batch device-lora-eviction-policy "
               "lora-eviction-policy",
        vllm="max-expert-lora-rank max-loras",
        lorax="compile-max-rank max-active-adapters adapter-memory-fraction"),
    Row("value", no_effect("--host-cache gives that limit in bytes"),
        sglang="max-host-loras max-loaded-loras", vllm="max-cpu-loras"),
    Row("list", _WHOLE, both="lora-target-modules"),
    Row("value", _TUNING, both="attention-backend",
        sglang="lora-backend max-lora-chunk-size lora-drain-wait-threshold grammar-backend "
               "page-size schedule-policy cuda-graph-max-bs-decode",
        vllm="lora-dtype block-size compilation-config", lorax="adapter-cycle-time-s"),
    Row("switch", _TUNING,
        sglang="lora-use-virtual-experts experts-shared-outer-loras enable-torch-compile "
               "disable-overlap-schedule skip-server-warmup",
        vllm="fully-sharded-loras specialize-active-lora enable-mixed-moe-lora-format "
             "enable-moe-shared-loras async-scheduling disable-log-stats disable-custom-all-reduce",
        lorax="compile"),
    Row("any", _TUNING, vllm="lora-split-k-reduction"),
    Row("any", do.warning("there is no speculative decoding; answers are the same without it"),
        both="speculative-*", lorax="speculative-*"),
)
# fmt: on

_REASONING = (
    "--reasoning --reasoning-parser",
    "a model's thinking has its own field in a chat; --reasoning none keeps it in the content",
)
#: What a line in a rival's flags logs at the start, unless it has one of the flags in front.
DIFFERENCES = {
    "SGLang": (
        ("--port --model-path", "the port is 8000, and 30000 only beside --model-path"),
        ("", "an adapter's name in `model` runs that adapter, and an unknown name is a 404; add "
             "placeholders such as 'default' to --served-model-name"),
        ("", "/load_lora_adapter_from_tensors takes safetensors, and never a pickle"),
        _REASONING,
    ),
    "vLLM": (
        ("--host", "the server listens on 127.0.0.1 alone; --host 0.0.0.0 opens it"),
        ("", "an adapter's embedding and lm_head tensors always apply"),
        _REASONING,
    ),
    "LoRAX": (
        ("--host --hostname", "the server listens on 127.0.0.1 alone; --hostname 0.0.0.0 opens it"),
        ("--fetch-adapters", "an unknown adapter_id is a 404; --fetch-adapters loads it instead"),
        ("--num-shard --tp", "one GPU is used; --num-shard N takes more"),
    ),
}  # fmt: skip
