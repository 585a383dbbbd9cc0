"""Counts what each call uses, by hour, tenant and adapter, and writes that to the store.

Nothing is done for each token. A call's `Meter` reads its *choices*, which are its sequences, when
the call ends and before each write. So a long stream is counted while it runs.

A *split* is a name that divides its traffic between *arms*, and each arm is counted apart.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aiohttp import web

from manylora.adapters.names.store import NameStore
from manylora.adapters.registry.threads import uninterrupted
from manylora.adapters.registry.view import AdapterView
from manylora.adapters.storage.records import (
    UsageCounts,
    UsageKey,
    UsageRows,
    add_usage_row,
)
from manylora.frontend.choice import Choice
from manylora.server.hosting.rates import TenantRates

HOUR = 3600


class Meter:
    """One call's usage, as its reply's `usage` counts it.

    A prompt counts once however many samples it has, from the first output for any of them.
    """

    def __init__(
        self,
        choices: Sequence[Choice],
        names: Sequence[Sequence[str]],
        view: AdapterView,
        rates: TenantRates | None,
    ) -> None:
        """`names` has the full names of each prompt's adapters. Tokens are spent from `rates`.

        `view` is the caller's view of the adapters. It knows the tenant, and the arm that was
        chosen for each split.
        """
        self._tenant = (view.tenant.id, view.tenant.uid) if view.tenant else ("", "")
        self._rates = rates
        # For each adapter and arm, the samples of each of its prompts.
        self._prompts: dict[tuple[str, str], list[Sequence[Choice]]] = {}
        self._counted: dict[tuple[str, str], UsageCounts] = {}
        first = 0
        prompt_tokens = 0
        for adapters in names:
            query = choices[first].query
            samples = choices[first : first + query.sampling.n]
            arm = view.arms.get(query.adapter, "") if isinstance(query.adapter, str) else ""
            row = ",".join(sorted(adapters)), arm
            self._prompts.setdefault(row, []).append(samples)
            prompt_tokens += len(samples[0].prompt)
            first += len(samples)
        if rates is not None:  # at once, since a prompt is work even if its client leaves early
            rates.spend_tokens(prompt_tokens)

    def read_into(self, rows: UsageRows) -> None:
        """Add what has been used since the last reading to the rows of the present hour."""
        hour = int(time.time()) // HOUR * HOUR
        for row, prompts in self._prompts.items():
            total = _tokens_of(prompts)
            before = self._counted.get(row, UsageCounts())
            if total == before:
                continue
            new = UsageCounts(
                requests=0 if self._counted else 1,  # a call counts once, in its first row
                prompt_tokens=total.prompt_tokens - before.prompt_tokens,
                cached_tokens=total.cached_tokens - before.cached_tokens,
                completion_tokens=total.completion_tokens - before.completion_tokens,
            )
            self._counted[row] = total
            add_usage_row(rows, UsageKey(hour, *self._tenant, *row), new)
            if self._rates is not None:
                self._rates.spend_tokens(new.completion_tokens)


def _tokens_of(prompts: list[Sequence[Choice]]) -> UsageCounts:
    prompt_tokens = cached_tokens = completion_tokens = 0
    for samples in prompts:
        if any(choice.token_ids or choice.finish_reason for choice in samples):
            prompt_tokens += len(samples[0].prompt)
            cached_tokens += samples[0].cached_tokens
            completion_tokens += sum(len(choice.token_ids) for choice in samples)
    return UsageCounts(0, prompt_tokens, cached_tokens, completion_tokens)


class UsageLedger:
    def __init__(self) -> None:
        self._meters: set[Meter] = set()  # of the open calls
        self._unwritten: UsageRows = {}
        self._writing = asyncio.Lock()

    @contextmanager
    def metering(self, meter: Meter) -> Iterator[None]:
        self._meters.add(meter)
        try:
            yield
        finally:
            self._meters.remove(meter)
            meter.read_into(self._unwritten)

    async def write(self, store: NameStore) -> None:
        """Store all that has been used so far. If that fails, the next call tries it again."""
        # If a write were cancelled halfway, it would be unknown whether its rows had been stored.
        await uninterrupted(self._write(store))

    async def _write(self, store: NameStore) -> None:
        async with self._writing:
            for meter in self._meters:
                meter.read_into(self._unwritten)
            rows = self._unwritten
            if not rows:
                return
            self._unwritten = {}
            try:
                await store.add_usage(rows)
            except BaseException:
                for key, counts in rows.items():
                    add_usage_row(self._unwritten, key, counts)
                raise


LEDGER = web.AppKey("ledger", UsageLedger)
