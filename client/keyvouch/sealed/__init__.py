"""Sealed files and directories: encrypted, authenticated, and readable at any offset."""

from keyvouch.sealed.info import Info, inspect
from keyvouch.sealed.job_files import SealedFiles
from keyvouch.sealed.owner import seal, unseal

__all__ = ["Info", "SealedFiles", "inspect", "seal", "unseal"]
