"""The experts that a sequence's tokens were routed to, as vLLM and SGLang write them in JSON.

`experts` is [tokens, layers, top-k]. Replies carry it as `routed_experts` if the request asks.
"""

import base64
import io

import numpy as np
from numpy.typing import NDArray


def as_vllm(experts: NDArray[np.int16]) -> str:
    """Base64 of a `.npy` file."""
    file = io.BytesIO()
    np.save(file, experts)
    return base64.b64encode(file.getbuffer()).decode()


def as_sglang(experts: NDArray[np.int16]) -> str:
    """Base64 of the bare numbers, as int32."""
    return base64.b64encode(experts.astype("<i4").tobytes()).decode()
