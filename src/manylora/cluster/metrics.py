"""Every replica's metrics as one page."""

from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


class _Joined(Collector):
    def __init__(self, pages: Mapping[str, bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page.decode()):
                empty = Metric(family.name, family.documentation, family.type)
                joined.setdefault(family.name, empty).samples += [
                    sample._replace(labels=sample.labels | {"replica": replica})
                    for sample in family.samples
                ]
        return joined.values()


def join(pages: Mapping[str, bytes]) -> bytes:
    """Each series gets the label `replica`."""
    return generate_latest(_Joined(pages))
