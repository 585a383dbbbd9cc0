"""Joins the `/metrics` pages of a cluster's replicas into one."""

from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


def join_pages(pages: Mapping[str, bytes]) -> bytes:
    """Merge the pages, which are keyed by replica id. Each series gets that id as `replica`."""
    return generate_latest(_JoinedPages(pages))


class _JoinedPages(Collector):
    def __init__(self, pages: Mapping[str, bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page.decode()):
                if family.name not in joined:
                    joined[family.name] = Metric(family.name, family.documentation, family.type)
                for sample in family.samples:
                    labels = sample.labels | {"replica": replica}
                    joined[family.name].samples.append(sample._replace(labels=labels))
        return joined.values()
