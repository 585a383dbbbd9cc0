"""Helpers with which the host fills the kernels' work lists.

A *work list* is a table that tells the programs of a kernel's fixed grid what to do in this step.
Each row is a *record*, such as one tile of tokens, with a fixed number of int32 *words*.
"""

import numpy as np

from manylora.ops.batch import Ints


def as_records(words: int, *fields: Ints) -> Ints:
    """Put the fields side by side, and fill up with zeros: [records, words]."""
    table = np.zeros((len(fields[0]), words), np.int32)
    table[:, : len(fields)] = np.array(fields).T
    return table


def ceil_divide(counts: Ints, per: int) -> Ints:
    """How many tiles of size `per` each count needs. It is `ceil_div`, typed for arrays."""
    return -(-counts // per)
