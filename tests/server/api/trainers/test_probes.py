"""What trainers ask before they begin."""

import asyncio
import re

from manylora.server.api.trainers import probes


def test_server_info_has_vllms_config_beside_the_other_fields(tiny):
    status, info = tiny.fetch("/server_info?config_format=json")
    config = info["vllm_config"]
    assert status == 200 and info["context_length"] == config["model_config"]["max_model_len"]
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert min(config["lora_config"].values()) > 10**5


def test_the_metrics_say_how_many_tokens_the_pool_holds(tiny):
    pattern = r'^vllm:cache_config_info\{.*kv_cache_size_tokens="(\d+)"'  # TRL's
    assert re.findall(pattern, tiny.fetch("/metrics")[1], re.MULTILINE) == [str(300 * 16)]


def test_liveness_needs_an_answer_from_the_engine(tiny, monkeypatch):
    assert tiny.fetch("/liveness") == (200, {"status": "ok"})
    monkeypatch.setattr(probes, "_LIVENESS_SECONDS", 0.01)
    monkeypatch.setattr(tiny.frontend.engine, "stats", lambda: asyncio.Event().wait())
    assert tiny.fetch("/liveness")[0] == 503


def test_the_small_answers(tiny):
    assert tiny.fetch("/get_world_size?include_dp=false") == (200, {"world_size": 1})
    assert tiny.fetch("/reset_prefix_cache?reset_running_requests=true", b"")[1]["success"] is True
    assert tiny.fetch("/art/capabilities")[1]["inplace_lora_load"] is True
