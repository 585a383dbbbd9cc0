"""The bytes that a token reads, against sums made by hand."""

from msgspec.structs import replace

from benchmarks.ceiling import bytes_per_token
from manylora.bench.generated import AdapterMaker
from manylora.bench.shapes import SHAPES
from manylora.bench.workload import Workload
from manylora.models.registry import parse_config

STREAM = Workload(requests=1, input_len=100, output_len=200)


def test_a_llama_token_reads_its_layers_its_head_its_adapter_and_its_kv():
    model = parse_config(SHAPES["llama-3.1-8b"])
    layer = 2 * 4096 * 4096 + 2 * 1024 * 4096 + 3 * 14336 * 4096
    kv = 200 * 2 * 8 * 128
    base = 2 * (32 * (layer + kv) + 128256 * 4096)
    assert bytes_per_token(model, STREAM) == base
    adapter = 2 * 41_943_040  # PEFT's count for rank 16 on all seven projections
    assert bytes_per_token(model, replace(STREAM, adapters=1)) == base + adapter


def test_a_gpt_oss_token_reads_four_experts_in_four_bits_and_half_the_layers_slide():
    model = parse_config(SHAPES["gpt-oss-20b"])
    attention_and_router = 2 * 2880 * (2 * 4096 + 2 * 512 + 32)
    experts = 4 * 3 * 2880 * 2880 // 2
    kv = 12 * (200 + 128) * 2 * 8 * 64 * 2
    head = 2 * 201088 * 2880
    assert bytes_per_token(model, STREAM) == 24 * (attention_and_router + experts) + kv + head


def test_generated_adapters_can_leave_out_routed_experts():
    maker = AdapterMaker(parse_config(SHAPES["qwen3-30b-a3b"]), "bfloat16")
    adapter = maker.make("a", 8, routed_experts=False)
    assert len(adapter.modules) == 48 * 4
