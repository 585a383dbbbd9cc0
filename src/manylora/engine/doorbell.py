"""How worker threads wake the engine's loop, which sleeps in a poll when it has nothing to do."""

import os


class Doorbell:
    """A pipe that is readable from a `ring` until the next `reset`."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()

    def fileno(self) -> int:
        """The descriptor to poll."""
        return self._reader

    def ring(self) -> None:
        os.write(self._writer, b".")

    def reset(self) -> None:
        """Call it only after the bell has rung, or it blocks."""
        os.read(self._reader, 4096)

    def close(self) -> None:
        os.close(self._reader)
        os.close(self._writer)
