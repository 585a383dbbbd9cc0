"""The record of six 32-bit words that tells `SamplingOps.sample` how to choose one row's token."""

PARAM_WORDS = 6

# These fields hold the bits of a float32.
TEMPERATURE = 0  # 0 chooses the likeliest token
TOP_P = 1
MIN_P = 2
# These are int32.
TOP_K = 3  # 0 keeps all tokens; otherwise it must be below the vocabulary's size
KEY_LOW = 4  # the two halves of the key from which the row's random noise is hashed
KEY_HIGH = 5

# The hash's odd multipliers, as int32: the golden ratio's, and MurmurHash3's two. All back ends use
# the same hash, and so draw the same tokens.
HASH_SPREAD = 0x9E3779B1 - 2**32
HASH_MIX_1 = 0x85EBCA6B - 2**32
HASH_MIX_2 = 0xC2B2AE35 - 2**32
