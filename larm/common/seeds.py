"""Seeds that follow from what they are for, so that no random state needs saving or sharing."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])
