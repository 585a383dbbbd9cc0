"""The `signature` of a thinking block, which clients send back unchanged with their next request.

Anthropic's holds the encrypted thoughts. Ours proves nothing and hides nothing: it only carries
thoughts that the block itself omits, so that the model sees them again in a loop of tool calls.
"""

import base64

_PREFIX = "manylora:"  # it also keeps a signature from being empty, which some clients refuse


def make_signature(omitted_thoughts: str) -> str:
    return _PREFIX + base64.b64encode(omitted_thoughts.encode()).decode()


def omitted_thoughts(signature: object) -> str | None:
    """The thoughts that a signature carries, or None if `make_signature` did not make it."""
    if not isinstance(signature, str) or not signature.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
