"""Reasoning between `<think>` and `</think>`, as DeepSeek, Qwen, GLM and others write it."""

from manylora.frontend.structured.format_base import ReasoningFormat


class ThinkTags(ReasoningFormat):
    name = "think"
    # These are vLLM's and SGLang's names for their parsers of this format.
    rival_names = (
        *("deepseek-r1", "deepseek_r1", "deepseek-v3", "deepseek_v3", "qwen3", "qwen3-thinking"),
        *("glm45", "nemotron_3", "nemotron_v3", "olmo3"),
    )
    opener = "<think>"
    closer = "</think>"
    markers = (opener, closer)
    is_generic = True  # other formats use these markers too, so it is tried after them

    def recognizes(self, template: str) -> bool:
        return "think>" in template


FORMATS = [ThinkTags()]
