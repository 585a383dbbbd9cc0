"""Helpers with which the host fills the kernels' work lists. A *word* is an int32."""

import numpy as np

from manylora.ops.batch import Ints


def as_records(words: int, *fields: Ints) -> Ints:
    """Put the fields side by side, and fill up with zeros: [records, words]."""
    table = np.zeros((len(fields[0]), words), np.int32)
    table[:, : len(fields)] = np.array(fields).T
    return table


def ceil_divide(counts: Ints, per: int) -> Ints:
    return -(-counts // per)
