"""Usage is read in the one thread that also stores it, and that revokes keys."""

from contextlib import closing

import pytest

from manylora.adapters.storage.database import Database
from manylora.adapters.storage.records import UsageCounts, UsageFilter, UsageKey


@pytest.mark.parametrize("chosen", [{"tenant": "t0"}, {"adapter": "t0/sql"}])
def test_reading_ones_own_usage_does_not_walk_the_others(chosen):
    def steps_beside(tenants):
        with closing(Database(None, "the database")) as database:
            database.create_tables()
            keys = [
                UsageKey(3600 * hour, f"t{i}", "uid", f"t{i}/sql", "")
                for hour in range(5)
                for i in range(tenants)
            ]
            database.add_usage(dict.fromkeys(keys, UsageCounts(1)))
            steps = []
            database.connection.set_progress_handler(lambda: steps.append(1), 1)
            assert len(database.read_usage(UsageFilter(0, 2**40, **chosen), 100)) == 5
            return len(steps)

    assert steps_beside(200) < 2 * steps_beside(2)
