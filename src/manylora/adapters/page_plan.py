"""Plans which bytes go where in an adapter's pages, and then writes them.

An *address* counts `UNIT` bytes from the start of the pool. Planning gives out addresses as if the
adapter's pages were the pool's first, in order. A *pointer* is an int32 word in those pages that
holds an address. Pointers are filled in last, by a `Relocation`, each time that the adapter is
loaded into some pages of the pool. The *pool* is the device memory that adapters share with the KV
cache, and an *image* is an adapter's pages in host memory.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manylora.adapters.canonical import Pause
from manylora.spec.pages import UNIT, PageLayout, ceil_div

Page = NDArray[np.uint8]
Addresses = NDArray[np.int64]
WORD_BYTES = 4
_THREADS = 3


@dataclass(frozen=True)
class Relocation:
    """An adapter's pointers, whose values depend on the pages that it is loaded into."""

    page_units: int
    #: By page of the adapter: the indices of its words that are pointers, and their planned values.
    words: dict[int, tuple[Addresses, Addresses]]

    def apply(self, image: Mapping[int, Page], destination: Sequence[int]) -> None:
        """Set the pointers in `image` for a copy of page i to the pool's page `destination[i]`."""
        moves = (np.array(destination) - np.arange(len(destination))) * self.page_units
        for page, (indices, planned) in self.words.items():
            image[page].view(np.int32)[indices] = planned + moves[planned // self.page_units]


class PagePlan:
    """Hands out addresses in order. It keeps references to the data, and copies only in `write`."""

    def __init__(self, layout: PageLayout) -> None:
        self._layout = layout
        self._next_address = 0
        self._copies: list[tuple[int, NDArray[np.uint8]]] = []  # an address, and [rows, bytes]
        self._pointers: list[tuple[int, Sequence[int] | Addresses]] = []  # first word, and values

    @property
    def pages(self) -> int:
        return ceil_div(self._next_address, self._layout.page_units)

    def place_rows(self, rows: NDArray[np.uint8]) -> list[int]:
        """Give each row of bytes an address. No row crosses a page's end."""
        page_units = self._layout.page_units
        row_units = ceil_div(rows.shape[1], UNIT)
        addresses: list[int] = []
        while len(rows):
            start = self._next_address
            units_left = page_units - start % page_units
            fitting = min(len(rows), units_left // row_units)
            if fitting == 0:
                self._next_address += units_left
                continue
            self._next_address += fitting * row_units
            self._copies.append((start, rows[:fitting]))
            addresses += range(start, self._next_address, row_units)
            rows = rows[fitting:]
        return addresses

    def place_array(self, values: NDArray[Any]) -> int:
        """Give a contiguous array one address."""
        return self.place_rows(values.reshape(1, -1).view(np.uint8))[0]

    def place_pointers(self, addresses: Addresses) -> int:
        """Place a list of addresses, in which -1 stands for none, and return the list's address."""
        address = self.place_array(addresses.astype(np.int32))
        self._pointers.append((address * UNIT // WORD_BYTES, addresses))
        return address

    def point(self, word: int, address: int) -> None:
        """Make a pointer of a word that is already placed, counted from the first page's start."""
        self._pointers.append((word, [address]))

    def write(self, image: Sequence[Page], pause: Pause) -> Relocation:
        """Copy everything into `pages` pages. The result's `apply` has yet to set the pointers."""

        def copy_every_nth(first: int) -> None:
            # `pause` blocks while the engine launches a step, so that this work does not delay it.
            for address, rows in self._copies[first::_THREADS]:
                pause()
                self._copy(image, address, rows)

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(copy_every_nth, range(_THREADS)))
        return self._relocation(pause)

    def _copy(self, image: Sequence[Page], address: int, rows: NDArray[np.uint8]) -> None:
        count, row_bytes = rows.shape
        stride = ceil_div(row_bytes, UNIT) * UNIT
        page, unit = divmod(address, self._layout.page_units)
        target = image[page][unit * UNIT : unit * UNIT + count * stride]
        target.reshape(count, stride)[:, :row_bytes] = rows

    def _relocation(self, pause: Pause) -> Relocation:
        word_runs = [np.zeros(0, np.int64)]  # there may be no pointer at all
        value_runs = [np.zeros(0, np.int64)]
        for first, run in self._pointers:
            pause()
            word_runs.append(np.arange(first, first + len(run)))
            value_runs.append(np.asarray(run))
        values = np.concatenate(value_runs)
        words = np.concatenate(word_runs)[values >= 0]
        values = values[values >= 0]
        pages, indices = np.divmod(words, self._layout.page_bytes // WORD_BYTES)
        by_page = {
            int(page): (indices[pages == page], values[pages == page]) for page in np.unique(pages)
        }
        return Relocation(self._layout.page_units, by_page)
