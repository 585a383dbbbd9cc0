"""Chooses the arm of a split that answers a request.

A *split* is a name that divides its traffic between adapters, its *arms*, as in an A/B test.
"""

import hashlib
import math
import random

from manylora.adapters.storage.records import Arm, Split

MAX_ARMS = 16


def choose_arm(name: str, split: Split, user: str | None) -> Arm:
    """Choose in proportion to the weights: the same for the same user, or else at random.

    This is weighted rendezvous hashing. Raising one arm's weight moves users only to that arm, so
    nobody goes back and forth while a canary grows.
    """
    arms = [arm for arm in split.arms if arm.weight > 0]
    if user is None:
        return random.choices(arms, [arm.weight for arm in arms])[0]

    def waiting_time(arm: Arm) -> float:
        """An exponential variate whose rate is the arm's weight, drawn from a hash.

        Each arm has the smallest one with a probability in proportion to its weight.
        """
        text = f"{name},{arm.name},{arm.version or ''},{user}".encode(errors="surrogatepass")
        uniform = (int.from_bytes(hashlib.sha256(text).digest()[:6]) + 1) / 2**48
        return -math.log(uniform) / arm.weight

    return min(arms, key=waiting_time)
