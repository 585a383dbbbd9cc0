"""Carries a step's new tokens to the host, each with what its request wants to know about it.

*Processed* logits have had the temperature, top-k, top-p and min-p applied, and a *sampling mask*
is the tokens that those filters kept. A row whose logits are broken, as by a NaN, has the token -1,
which is clamped to 0 before it is used as an index.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from manylora.runner.distribution import PendingMasks, processed_logits
from manylora.runner.logprobs import LogprobsWanted, PendingLogprobs
from manylora.runner.transfers import download, upload
from manylora.spec.plan import Sample
from manylora.spec.sampling import Sampling


class PendingSamples:
    """Making one launches the work. `read` may be called once the step has ended."""

    def __init__(
        self, tokens: Tensor, raw_logits: Tensor, logits: Tensor, samplings: Sequence[Sampling]
    ) -> None:
        """All have a row for each token. `logits` are after bias, penalties and grammar masks."""
        self._tokens = download(tokens)
        self._logprobs: list[tuple[list[int], PendingLogprobs]] = []  # each with its rows
        self._masks: tuple[list[int], PendingMasks] | None = None

        raw_rows: list[int] = []
        processed_rows: list[int] = []
        mask_rows = []
        for row, sampling in enumerate(samplings):
            if sampling.return_sampling_mask:
                mask_rows.append(row)
            if sampling.logprobs is not None:
                is_processed = sampling.logprobs_mode == "processed_logprobs"
                (processed_rows if is_processed else raw_rows).append(row)

        def take(tensor: Tensor, rows: list[int]) -> Tensor:
            return tensor[upload(np.array(rows), tensor.device)]

        def process(rows: list[int]) -> Tensor:
            chosen = take(tokens, rows).clamp(0)
            return processed_logits(take(logits, rows), chosen, [samplings[row] for row in rows])

        def add_logprobs(rows: list[int], their_logits: Tensor) -> None:
            wanted = [_wanted(samplings[row]) for row in rows]
            chosen = take(tokens, rows).clamp(0)
            self._logprobs.append((rows, PendingLogprobs([their_logits], chosen, wanted)))

        if raw_rows:
            add_logprobs(raw_rows, take(raw_logits, raw_rows))
        if processed_rows:
            processed = process(processed_rows)
            add_logprobs(processed_rows, processed)
        if mask_rows:
            if mask_rows != processed_rows:  # a trainer asks for both, and then one pass will do
                processed = process(mask_rows)
            self._masks = (mask_rows, PendingMasks(processed))

    def read(self) -> list[Sample]:
        samples = [Sample(token) for token in self._tokens.tolist()]
        for rows, logprobs in self._logprobs:
            for row, logprob in zip(rows, logprobs.read(), strict=True):
                samples[row].logprob = logprob
        if self._masks is not None:
            rows, masks = self._masks
            for row, mask in zip(rows, masks.read(), strict=True):
                samples[row].sampling_mask = mask
        return samples


def _wanted(sampling: Sampling) -> LogprobsWanted:
    return LogprobsWanted(sampling.logprobs or 0, sampling.logprob_token_ids)
