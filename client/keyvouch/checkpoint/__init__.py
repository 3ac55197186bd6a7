"""Sealed storage for `torch.distributed.checkpoint`. A checkpoint is whole or absent."""

from keyvouch.extras import needing

with needing("torch"):
    from keyvouch.checkpoint.reader import SealedReader, has_checkpoint
    from keyvouch.checkpoint.writer import SealedWriter

__all__ = ["SealedReader", "SealedWriter", "has_checkpoint"]
