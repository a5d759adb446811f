"""Between sequences that lie end to end, and sequences padded to one length."""

from ._ops.jagged import pad, unpad

__all__ = ["pad", "unpad"]
