"""The rules for the rivals' flags that manylora translates, and for the commonest that it ignores.

`missing_flags.toml` has all their other flags, and docs/migrating.md describes these one by one.

The *rivals* are vLLM, SGLang and LoRAX. A `Rule` has what follows the flag, what the flag does, and
each rival's names for it; `both` stands for SGLang and vLLM.
"""

from manylora.cli.rivals import effects
from manylora.cli.rivals.effects import choice, differs, no_effect, refused, to, turns_off, turns_on
from manylora.cli.rivals.rule import Rule
from manylora.frontend.structured.formats import REASONING_FORMATS, TOOL_FORMATS

_ALWAYS_ON = no_effect("it is always on")
_ONE_POOL = no_effect("adapters of any rank and number share one pool with the KV cache")
_NOTHING_TO_TUNE = no_effect("there is nothing of the kind to tune")
_WHOLE_ADAPTER = effects.warning("every tensor of every adapter is applied, whatever the list")
_ADAPTERS_ONLY = effects.warning("a trainer must send its adapter; full weights are refused")
_NO_SPECULATION = effects.warning(
    "speculation needs no draft model and no settings; --speculation off turns it off"
)

# fmt: off
TABLE = (
    # The model and its adapters
    Rule("value", effects.model, sglang="model-path", both="model", lorax="model-id"),
    Rule("value", effects.revision, both="revision", lorax="revision"),
    Rule("list", to("--served-model-name"), both="served-model-name"),
    Rule("list", effects.adapter, sglang="lora-paths", vllm="lora-modules"),
    Rule("list", effects.adapter_id, lorax="preloaded-adapter-ids"),
    Rule("value", effects.adapter_id, lorax="adapter-id"),
    Rule("value", effects.to_variable("HF_HUB_CACHE"),
         both="download-dir", lorax="huggingface-hub-cache weights-cache-override"),
    Rule("any", effects.hf_token, vllm="hf-token"),
    Rule("value", to("--tokenizer"), sglang="tokenizer-path"),
    Rule("value", to("--seed"), sglang="random-seed"),
    Rule("value", choice({"auto safetensors": "--load-format=auto",
                          "dummy": "--load-format=dummy"}),
         both="load-format"),
    Rule("value", choice({"auto vllm sglang": "--model-impl=auto",
                          "transformers": "--model-impl=transformers"}),
         both="model-impl"),
    Rule("value", choice({"auto": "--dtype=auto", "bfloat16": "--dtype=bfloat16",
                          "float16 half": "--dtype=float16", "float32 float": "--dtype=float32"}),
         both="dtype", lorax="dtype"),
    Rule("value", choice({"fp8 w8a8_fp8": "--quantization=fp8",
                          "gptq gptq_marlin": "--quantization=gptq",
                          "awq awq_marlin": "--quantization=awq",
                          "compressed-tensors": "--quantization=compressed-tensors",
                          "bitsandbytes bitsandbytes-nf4": "--quantization=bitsandbytes"}),
         both="quantization", vllm="-q", lorax="quantize"),
    Rule("value", choice({"auto": "--kv-cache-dtype=auto", "fp8 fp8_e4m3": "--kv-cache-dtype=fp8"}),
         both="kv-cache-dtype"),
    Rule("switch", no_effect("no code from a model's folder runs"),
         both="trust-remote-code", lorax="trust-remote-code"),
    Rule("value", refused("each request names its own adapter"), vllm="default-mm-loras"),
    Rule("list", to("--image-host"), both="allowed-media-domains"),
    Rule("value", effects.media_limits,
         sglang="limit-mm-data-per-request", vllm="limit-mm-per-prompt"),
    Rule("switch", effects.text_only, sglang="disable-multimodal", both="language-model-only"),
    # Address and keys
    Rule("value", to("--host"), both="host", lorax="hostname"),
    Rule("value", to("--port"), both="port", lorax="port -p"),
    Rule("list", to("--api-key"), both="api-key"),
    Rule("switch", turns_on("--return-routed-experts"), both="enable-return-routed-experts"),
    Rule("switch", turns_on("--deterministic"), sglang="enable-deterministic-inference"),
    Rule("switch", _ALWAYS_ON, sglang="enable-response-store"),
    Rule("switch", lambda line, _, on: line.add("--log-format", "json" if on else "text"),
         lorax="json-output"),
    Rule("value", to("--root-path"), sglang="fastapi-root-path"),
    Rule("list", to("--allowed-origins"), lorax="cors-allow-origin"),
    Rule("list", to("--allowed-methods"), lorax="cors-allow-method"),
    Rule("list", to("--allowed-headers"), lorax="cors-allow-header"),
    Rule("switch", turns_on("--allow-credentials"), lorax="cors-allow-credentials"),
    Rule("value", to("--otlp-traces-endpoint"), lorax="otlp-endpoint"),
    Rule("value", effects.to_variable("OTEL_SERVICE_NAME"), sglang="otlp-service-name"),
    Rule("value", to("--drain-seconds"), vllm="shutdown-timeout"),
    # Devices, memory and scheduling
    Rule("value", to("--tp"),
         sglang="tp-size", both="tensor-parallel-size", vllm="-tp", lorax="num-shard"),
    Rule("value", to("--dp"), sglang="dp-size", both="data-parallel-size", vllm="-dp"),
    Rule("value", refused("pipeline parallelism is not supported; use --tp", "1"),
         sglang="pp-size", both="pipeline-parallel-size", vllm="-pp"),
    Rule("value", effects.expert_parallel_size, sglang="ep-size ep expert-parallel-size"),
    Rule("switch", turns_on("--enable-expert-parallel"), sglang="enable-ep-moe", vllm="-ep"),
    Rule("value", effects.attention_dp_size, sglang="attn-dp-size attention-data-parallel-size"),
    Rule("value", to("--memory-fraction"),
         vllm="gpu-memory-utilization device-memory-utilization", lorax="cuda-memory-fraction"),
    Rule("value", differs(to("--memory-fraction"), "covers activations too"),
         sglang="mem-fraction-static"),
    Rule("value", differs(to("--pool-size", effects.count), "is shared with the adapters"),
         vllm="kv-cache-memory-bytes"),
    Rule("value", to("--pool-tokens", effects.count), lorax="max-batch-total-tokens"),
    Rule("value", effects.max_total_tokens, sglang="max-total-tokens", lorax="max-total-tokens"),
    Rule("value", effects.context_length, sglang="context-length", vllm="max-model-len"),
    Rule("value", to("--max-prompt-len"), lorax="max-input-length"),
    Rule("value", to("--max-num-seqs"), sglang="max-running-requests"),
    Rule("value", to("--max-queued"), sglang="max-queued-requests", vllm="max-num-queued-reqs"),
    Rule("value", differs(effects.concurrent_requests, "lets that many run, and as "
         "many again wait"),
         lorax="max-concurrent-requests"),
    Rule("value", effects.step_tokens, sglang="chunked-prefill-size max-prefill-tokens",
         vllm="max-num-batched-tokens", lorax="max-batch-prefill-tokens"),
    Rule("switch", turns_on("--prefix-caching"),
         vllm="enable-prefix-caching", lorax="prefix-caching"),
    Rule("switch", turns_off("--prefix-caching"), sglang="disable-radix-cache"),
    Rule("switch", turns_off("--graphs"), vllm="enforce-eager", lorax="eager",
         sglang="disable-cuda-graph disable-decode-cuda-graph disable-prefill-cuda-graph"),
    Rule("switch", effects.priority_scheduling, sglang="enable-priority-scheduling"),
    Rule("switch", effects.low_values_first, sglang="schedule-low-priority-values-first"),
    Rule("value", choice({"fcfs": "", "priority": "--priority=low_first"}),
         vllm="scheduling-policy"),
    # Requests and replies
    Rule("value", to("--chat-template-kwargs"), both="default-chat-template-kwargs"),
    Rule("value", effects.format_name("--tool-format", TOOL_FORMATS), both="tool-call-parser"),
    Rule("value", effects.format_name("--reasoning", REASONING_FORMATS), both="reasoning-parser"),
    Rule("value", choice({"model": "--model-sampling", "openai": "--no-model-sampling"}),
         sglang="sampling-defaults"),
    Rule("value", choice({"auto": "--model-sampling", "vllm": "--no-model-sampling"}),
         vllm="generation-config"),
    Rule("value", effects.generation_config, vllm="override-generation-config"),
    Rule("switch", turns_on("--incremental-streaming"), sglang="incremental-streaming-output"),
    Rule("switch", turns_on("--truncate-prompts"), sglang="allow-auto-truncate"),
    Rule("switch", turns_on("--tokens-as-ids"), vllm="return-tokens-as-token-ids"),
    Rule("switch", turns_on("--always-usage"),
         sglang="stream-response-default-include-usage", vllm="enable-force-include-usage"),
    Rule("switch", turns_on("--log-requests"), vllm="enable-log-requests"),
    Rule("switch", turns_off("--log-requests"),
         vllm="disable-log-requests disable-uvicorn-access-log"),
    Rule("value", differs(to("--max-n"), "limits n too"), lorax="max-best-of"),
    Rule("value", to("--max-stops"), lorax="max-stop-sequences"),
    Rule("value", choice({"trace debug info": "", "warning error critical": "--no-log-requests"}),
         vllm="uvicorn-log-level"),
    # No effect
    Rule("switch", _ALWAYS_ON, both="enable-lora",
         sglang="enable-lora-overlap-loading lora-strict-loading enable-metrics "
                "enable-cache-report",
         vllm="enable-sleep-mode "
              "enable-lora-embedding-modules enable-auto-tool-choice enable-prompt-tokens-details "
              "enable-chunked-prefill enable-tower-connector-lora enable-scale-out"),
    Rule("value", _ONE_POOL, both="max-lora-rank",
         sglang="max-device-loras max-loras-per-batch device-lora-eviction-policy "
                "lora-eviction-policy",
         vllm="max-expert-lora-rank max-loras",
         lorax="compile-max-rank max-active-adapters adapter-memory-fraction"),
    Rule("value", no_effect("--host-cache gives that limit in bytes"),
         sglang="max-host-loras max-loaded-loras", vllm="max-cpu-loras"),
    Rule("any", _ADAPTERS_ONLY, vllm="weight-transfer-config"),
    Rule("list", _WHOLE_ADAPTER, both="lora-target-modules"),
    Rule("value", _NOTHING_TO_TUNE, both="attention-backend",
         sglang="lora-backend max-lora-chunk-size lora-drain-wait-threshold grammar-backend "
                "page-size schedule-policy cuda-graph-max-bs cuda-graph-max-bs-decode",
         vllm="lora-dtype block-size compilation-config -cc", lorax="adapter-cycle-time-s"),
    Rule("switch", _NOTHING_TO_TUNE,
         sglang="lora-use-virtual-experts experts-shared-outer-loras enable-torch-compile "
                "disable-overlap-schedule skip-server-warmup",
         vllm="fully-sharded-loras specialize-active-lora enable-mixed-moe-lora-format "
              "enable-moe-shared-loras async-scheduling disable-log-stats "
              "disable-custom-all-reduce",
         lorax="compile"),
    Rule("any", _NOTHING_TO_TUNE, vllm="lora-split-k-reduction"),
    Rule("any", _NO_SPECULATION, both="speculative-*", lorax="speculative-*"),
)
# fmt: on

_REASONING = (
    "--reasoning --reasoning-parser",
    "a model's thinking has its own field in a chat; --reasoning none keeps it in the content",
)
#: What the log says at the start if the line was written for this rival. In each pair, any of the
#: flags in the first item makes the note in the second unnecessary.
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
