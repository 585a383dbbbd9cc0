"""Ways to wait that fail after a while, so that a test which hangs says where.

pytest's own timeout is the last resort. It counts a whole test, and only stops the main thread.
"""

import asyncio
import time

TIMEOUT = 300  # seconds, for any one wait


async def with_deadline(work, seconds=TIMEOUT):
    """Await `work` in the caller's task. On Python 3.11, `asyncio.wait_for` would start another."""
    async with asyncio.timeout(seconds):
        return await work


def run_async(work, seconds=TIMEOUT):
    """`asyncio.run`, with one deadline for everything that `work` awaits."""
    return asyncio.run(with_deadline(work, seconds))


def until(condition, seconds=TIMEOUT):
    """`for _ in until(condition)` is `while not condition()` with a deadline."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition did not hold within {seconds} s"
        yield


def wait_until(condition, seconds=TIMEOUT):
    for _ in until(condition, seconds):
        time.sleep(0.01)
