"""Choosing, among the brought and stored bodies of a RIM, the one that a device is judged by."""

from dataclasses import dataclass, field
from typing import NamedTuple

from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import Collateral, NotGenuine
from keyvouch_attest.nvidia.ocsp import Standing, Statuses
from keyvouch_attest.nvidia.report import Field, Report
from keyvouch_attest.nvidia.rim import RIM_ROOT, Rim, rim_slot, verify_rim
from keyvouch_attest.pki.inquiry import Inquiry

_MISMATCH = "nvidia.rim_mismatch"
_NVDEC0_INDEX, _NVDEC0_DISABLED = 35, b"\x55"


class Wanted(NamedTuple):
    label: str  # "driver" or "VBIOS"
    id: str
    products: tuple[str, ...]
    version: str

    def fits(self, rim: Rim) -> bool:
        return rim.version == self.version and rim.product in self.products


class Candidate(NamedTuple):
    rim: Rim
    body: bytes
    brought: bool


class _Judged(NamedTuple):
    candidate: Candidate
    failure: Reason | None
    standing: Standing


@dataclass
class Findings:
    """All that a device's collateral has shown so far."""

    revocations: list[Reason] = field(default_factory=list)
    unchecked: list[Reason] = field(default_factory=list)
    collateral: list[Collateral] = field(default_factory=list)
    failures: list[Reason] = field(default_factory=list)
    roots: set[str] = field(default_factory=set)
    matched: list[Rim] = field(default_factory=list)

    def add(self, standing: Standing) -> None:
        self.revocations += standing.revocations
        self.unchecked += standing.unchecked
        self.collateral += standing.collateral


def stored_candidates(wanted: Wanted, simulated: bool, inquiry: Inquiry) -> list[Candidate]:
    # What a simulator has signed must not turn a real device's result into a simulated one.
    roots = (RIM_ROOT, *sorted(inquiry.simulator_roots)) if simulated else (RIM_ROOT,)
    candidates = []
    for root in roots:
        for product in wanted.products:
            slot = rim_slot(root, product, wanted.version)
            for body in inquiry.stored(slot):
                try:
                    rim = verify_rim(body, inquiry)
                except NotGenuine:
                    continue
                if rim.slot == slot:
                    candidates.append(Candidate(rim, body, brought=False))
    return candidates


def judge(
    wanted: Wanted, candidates: list[Candidate], report: Report, statuses: Statuses, into: Findings
) -> None:
    usable: list[_Judged] = []
    revoked: list[_Judged] = []
    for candidate in candidates:
        standing = statuses.of(candidate.rim.subjects, f"the {wanted.label} RIM's chain")
        judged = _Judged(candidate, _failure(wanted, candidate.rim, report), standing)
        (revoked if standing.revocations else usable).append(judged)
    for judged in revoked:
        into.collateral += [item for item in judged.standing.collateral if item.revokes]
        # NVIDIA signs a RIM afresh when it revokes a signer; the old body stays in the store.
        if judged.candidate.brought or not usable:
            into.revocations += judged.standing.revocations
        else:
            into.collateral.append(_keep(judged.candidate))
    if not usable:
        into.unchecked.append(Reason("nvidia.rim_missing", f"no current RIM {wanted.id}"))
        return
    best = min(usable, key=lambda judged: _rank(wanted, judged))
    into.add(best.standing)
    into.collateral.append(_keep(best.candidate))
    into.roots.add(best.candidate.rim.root)
    if best.failure:
        into.failures.append(best.failure)
    else:
        into.matched.append(best.candidate.rim)


def check_overlap(findings: Findings) -> None:
    if len(findings.matched) == 2:
        driver, vbios = findings.matched
        if both := driver.references.keys() & vbios.references.keys():
            message = "the driver and VBIOS RIMs both claim some indexes"
            findings.failures.append(Reason(_MISMATCH, message, ", ".join(map(str, sorted(both)))))


def _rank(wanted: Wanted, judged: _Judged) -> tuple[bool, bool, bool, bool, bool, bytes]:
    """Least is best. A stored body goes before a brought copy, so copies are not stored again."""
    rim, _, brought = judged.candidate
    return (
        judged.failure is not None,
        not wanted.fits(rim),
        bool(judged.standing.unchecked),
        rim.root != RIM_ROOT,
        brought,
        rim.content,
    )


def _keep(candidate: Candidate) -> Collateral:
    return Collateral(candidate.rim.slot, candidate.body, candidate.rim.issued_at, permanent=True)


def _failure(wanted: Wanted, rim: Rim, report: Report) -> Reason | None:
    if not wanted.fits(rim):
        message = f"the {wanted.label} RIM is not for {wanted.products[0]} {wanted.version}"
        return Reason(_MISMATCH, message, found=f"{rim.product} {rim.version}")
    measured = report.measurements.get
    wrong = [index for index, right in rim.references.items() if measured(index + 1) not in right]
    if _NVDEC0_INDEX in wrong and report.fields.get(Field.NVDEC0_STATUS) == _NVDEC0_DISABLED:
        wrong.remove(_NVDEC0_INDEX)
    if wrong:
        where = f"index{'es' if len(wrong) > 1 else ''} {', '.join(map(str, sorted(wrong)))}"
        return Reason(
            _MISMATCH, f"measurements differ from the {wanted.label} RIM {wanted.id} at {where}"
        )
    if not rim.references:
        return Reason(_MISMATCH, f"the {wanted.label} RIM {wanted.id} has no active measurement")
    return None
