"""Server-sent events, as a client reads them."""

from tests.support.launcher import open_url, strict_json


def read_events(url, body):
    """Each event's JSON, or the text "[DONE]"."""
    with open_url(url, body) as response:
        text = response.read().decode()
        assert response.headers.get_content_type() == "text/event-stream", text
    payloads = [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]
    return [each if each == "[DONE]" else strict_json(each) for each in payloads]
