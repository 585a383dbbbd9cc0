import pytest

from manylora.engine import intake
from tests.scheduler.world import FETCHES


@pytest.fixture(autouse=True)
def small_world(monkeypatch):
    """Adapters need no packing, and margins are narrow enough for short sequences to cross."""
    monkeypatch.setattr("manylora.scheduler.scheduler._GROWTH", 1)
    monkeypatch.setattr("manylora.scheduler.residency._FETCHES", FETCHES)
    monkeypatch.setattr(intake, "Packing", lambda adapter, sites, layout, pause: adapter)
