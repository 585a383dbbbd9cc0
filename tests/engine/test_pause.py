"""The loop under a pause, on a simulated device that runs a step ahead as a GPU does."""

from contextlib import closing

from manylora.spec import messages
from tests.scheduler.world import World


def test_the_step_in_flight_is_reported_before_any_later_reply_and_none_follows():
    with closing(World(pages=16, host_pages=16, ahead=True)) as world:
        engine = world.engine
        world.add(None, length=5, max_tokens=10)
        engine.step()
        assert engine.take_news() == []
        engine.handle(messages.Pause(True))
        engine.handle(messages.GetStats())
        assert [*map(type, engine.take_news())] == [messages.Outputs, messages.Stats]
        assert not engine.step() and engine.take_news() == []

        engine.handle(messages.Pause(False))
        while engine.step():
            pass
        [rest] = engine.take_news()
        assert len(rest.outputs) == 9 and rest.outputs[-1].finish == "length"
