"""Seeds and ids that follow from what they are for, so that none needs saving or sharing."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def content_id(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]
