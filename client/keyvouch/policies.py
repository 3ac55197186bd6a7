"""Drafting and trying a policy on evidence, with no broker."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from keyvouch import collection
from keyvouch.settings import StrPath
from keyvouch_attest.evidence import Evidence, Machine, NotGenuine, Trust
from keyvouch_attest.evidence_dir import read_evidence
from keyvouch_attest.machine import verify_machine
from keyvouch_attest.policy import Appraisal, Policy


def gather(directories: Sequence[Path], simulator: Machine | StrPath | None) -> Evidence:
    """Recorded evidence, or else this machine's."""
    if directories:
        return read_evidence(directories)
    return collection.collect(collection.find_machine(simulator), secrets.token_bytes(32))


def check(policy: Policy, evidence: Evidence, now: datetime) -> Appraisal:
    """The broker's own verification and appraisal. Only the binding to a request is left out."""
    try:
        return policy.appraise(verify_machine(evidence, Trust(now, policy.simulator_roots)), now)
    except NotGenuine as error:
        return (
            Appraisal(pending=error.reasons)
            if error.awaits_collateral
            else Appraisal(error.reasons)
        )
