"""The auditor's side: copy a broker's log into a folder, and check that folder offline."""

from keyvouch.audit.exporter import Exported, export
from keyvouch.audit.verifier import Summary, verify

__all__ = ["Exported", "Summary", "export", "verify"]
