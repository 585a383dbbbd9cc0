"""The keys under which a sequence's blocks are found in the prefix cache."""

import hashlib

import msgspec

from manylora.spec.cache import BLOCK_TOKENS
from manylora.spec.messages import Request


class BlockHashes:
    """For each full block, a hash of all that its KV depends on, or must be kept apart by.

    Each hash includes the one before it, and so stands for the whole prefix. Hashes are computed
    when they are first asked for.
    """

    def __init__(self, request: Request, tokens: list[int], long_rope: bool = False) -> None:
        """`tokens` is the sequence's own list, which grows as it generates.

        `long_rope` says that the sequence has grown long enough for LongRoPE's long frequencies.
        They apply at all its positions, so it cannot share KV with a short sequence.
        """
        self._request = request
        self._tokens = tokens
        self._long_rope = long_rope
        self._hashes: list[bytes] = []

    def __getitem__(self, block: int) -> bytes:
        while len(self._hashes) <= block:
            self._hashes.append(self._hash(len(self._hashes)))
        return self._hashes[block]

    def _hash(self, block: int) -> bytes:
        request = self._request
        start = block * BLOCK_TOKENS
        end = start + BLOCK_TOKENS
        parent = self._hashes[block - 1] if block > 0 else b""

        # Before an activated LoRA's invocation, the blocks are the base model's and shared with it.
        adapters = None
        if request.adapters and end > request.adapters_from:
            adapters = (request.adapters, request.adapters_from)

        # An image that began earlier is in the parent's hash. The time of an image's first token,
        # an int32 in `positions`, tells the same frames of a video at another rate apart.
        images = [
            (image.digest, image.start, request.positions[4 * image.start : 4 * image.start + 4])
            for image in request.images
            if start <= image.start < end
        ]
        fields = (parent, self._tokens[start:end], adapters, request.salt, self._long_rope, images)
        return hashlib.sha256(msgspec.msgpack.encode(fields)).digest()
