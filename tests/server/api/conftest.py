import pytest

from manylora.server.tracking.open_requests import RequestTracker

#: It writes every field of a message that a translation could lose, and reveals its formats.
AGENT_TEMPLATE = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{{ enable_thinking }}"
    "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.reasoning }}|{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.id }}{{ c.function | tojson }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture(scope="module")
def agent(tiny, tmp_path_factory):
    """Loads the adapter "agent", which may reason and call tools."""
    styles = {"agent": (AGENT_TEMPLATE, ["<think>", "</think>", "<tool_call>", "</tool_call>"])}
    with tiny.with_styles(styles, tmp_path_factory.mktemp("agent")):
        yield


@pytest.fixture
def asked(tiny, monkeypatch):
    """The `Choice` of each request's first sequence, with its query and its prompt's tokens."""

    def record(tracker, generation, follow=RequestTracker.follow):
        choices.append(generation.choices[0])
        follow(tracker, generation)

    choices = []
    monkeypatch.setattr(RequestTracker, "follow", record)
    return choices
