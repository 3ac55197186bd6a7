"""Choosing, among the brought and stored bodies of a RIM, the one that a device is judged by."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import Collateral, NotGenuine
from keyvouch_attest.nvidia.firmware import Firmware
from keyvouch_attest.nvidia.ocsp import Standing, Statuses
from keyvouch_attest.nvidia.report import Field, Report
from keyvouch_attest.nvidia.rim import RIM, RIM_ROOT, Rim, rim_slot, verify_rim
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.wants import Want

RIM_FILES = {"driver": "driver-rim.xml", "VBIOS": "vbios-rim.xml"}
_MISMATCH = "nvidia.rim_mismatch"
_NVDEC0_INDEX, _NVDEC0_DISABLED = 35, b"\x55"


class _Wanted(NamedTuple):
    label: str  # "driver" or "VBIOS"
    id: str
    products: tuple[str, ...]
    version: str

    def fits(self, rim: Rim) -> bool:
        return rim.version == self.version and rim.product in self.products


class _Candidate(NamedTuple):
    rim: Rim
    body: bytes
    brought: bool


class _Judged(NamedTuple):
    candidate: _Candidate
    failure: Reason | None
    standing: Standing


@dataclass
class Findings:
    """How a device stands against its RIMs. Devices that stand alike share one: never change it."""

    revocations: list[Reason] = field(default_factory=list)
    unchecked: list[Reason] = field(default_factory=list)
    collateral: list[Collateral] = field(default_factory=list)
    failures: list[Reason] = field(default_factory=list)
    roots: set[str] = field(default_factory=set)
    matched: list[Rim] = field(default_factory=list)
    match: bool | None = None


class Shelf:
    """Every authentic, current body of the RIMs that one firmware needs."""

    def __init__(
        self, files: Mapping[str, bytes], firmware: Firmware, simulated: bool, inquiry: Inquiry
    ) -> None:
        self._inquiry = inquiry
        brought = {
            label: _brought(files[name], inquiry)
            for label, name in RIM_FILES.items()
            if name in files
        }
        # What a simulator has signed must not turn a real device's result into a simulated one.
        simulators = inquiry.simulator_roots if simulated else frozenset()
        roots = (RIM_ROOT, *sorted(simulators))
        self._choices, self._wants = {}, {}
        for wanted in _wanted(firmware):
            own = [brought[wanted.label]] if wanted.label in brought else []
            slots = [rim_slot(r, name, wanted.version) for r in roots for name in wanted.products]
            self._wants[wanted] = Want(RIM, wanted.id, tuple(slots), (), simulators)
            stored = [candidate for slot in slots for candidate in _stored(slot, inquiry)]
            others = [each for each in stored if not own or each.body != own[0].body]
            self._choices[wanted] = others + own
        rims = [each.rim for candidates in self._choices.values() for each in candidates]
        subjects = [subject for rim in rims for subject in rim.subjects]
        self.all_brought = all(wanted.label in brought for wanted in self._choices)
        self.issuers = {subject.issuer.id: subject.issuer for subject in subjects}
        self.blocks = sorted({index + 1 for rim in rims for index in rim.references})

    def judge(self, report: Report, statuses: Statuses) -> Findings:
        findings = Findings()
        for wanted, candidates in self._choices.items():
            matched = len(findings.matched)
            _choose(wanted, candidates, report, statuses, findings, self._inquiry.advice)
            # After a mismatch too: NVIDIA may have published another body since.
            self._inquiry.need(self._wants[wanted], lacking=len(findings.matched) == matched)
        _check_overlap(findings)
        complete = len(findings.matched) == len(self._choices)
        findings.match = False if findings.failures else complete or None
        # The RIMs' chains share their CAs.
        findings.collateral = list({id(item): item for item in findings.collateral}.values())
        return findings


def _wanted(firmware: Firmware) -> list[_Wanted]:
    vbios = _Wanted("VBIOS", firmware.vbios_rim_id, firmware.products, firmware.vbios_version)
    if firmware.driver_rim_id is None or firmware.driver_version is None:
        return [vbios]
    version = firmware.driver_version.upper()
    return [_Wanted("driver", firmware.driver_rim_id, firmware.products, version), vbios]


def admit_rim(body: bytes, inquiry: Inquiry) -> tuple[Rim, Collateral]:
    """A RIM that comes without a device, and the copy of it to keep."""
    candidate = _brought(body, inquiry)
    return candidate.rim, _keep(candidate)


def _brought(body: bytes, inquiry: Inquiry) -> _Candidate:
    """A stored copy stands in for it, or endless re-encodings of one RIM would each be kept."""
    rim = verify_rim(body, inquiry)
    copies = (each for each in _stored(rim.slot, inquiry) if each.rim.content == rim.content)
    return next(copies, _Candidate(rim, body, brought=True))._replace(brought=True)


def _stored(slot: str, inquiry: Inquiry) -> list[_Candidate]:
    candidates = []
    for body in inquiry.stored(slot):
        try:
            rim = verify_rim(body, inquiry)
        except NotGenuine:
            continue
        if rim.slot == slot:
            candidates.append(_Candidate(rim, body, brought=False))
    return candidates


def _choose(
    wanted: _Wanted,
    candidates: list[_Candidate],
    report: Report,
    statuses: Statuses,
    into: Findings,
    advice: str,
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
        into.unchecked.append(Reason("nvidia.rim_missing", f"no current RIM {wanted.id}{advice}"))
        return
    best = min(usable, key=lambda judged: _rank(wanted, judged))
    into.unchecked += best.standing.unchecked
    into.collateral += [*best.standing.collateral, _keep(best.candidate)]
    into.roots.add(best.candidate.rim.root)
    if best.failure:
        into.failures.append(best.failure)
    else:
        into.matched.append(best.candidate.rim)


def _check_overlap(findings: Findings) -> None:
    if len(findings.matched) == 2:
        driver, vbios = findings.matched
        if both := driver.references.keys() & vbios.references.keys():
            message = "the driver and VBIOS RIMs both claim some indexes"
            findings.failures.append(Reason(_MISMATCH, message, ", ".join(map(str, sorted(both)))))


def _rank(wanted: _Wanted, judged: _Judged) -> tuple[bool, bool, bool, bool, bytes]:
    """Least is best. The order is total, so that a replay chooses the same body."""
    rim = judged.candidate.rim
    return (
        judged.failure is not None,
        not wanted.fits(rim),
        bool(judged.standing.unchecked),
        rim.root != RIM_ROOT,
        rim.content,
    )


def _keep(candidate: _Candidate) -> Collateral:
    rim, body, _ = candidate
    return Collateral(rim.slot, body, rim.issued_at, permanent=True, expires_at=rim.validity.end)


def _failure(wanted: _Wanted, rim: Rim, report: Report) -> Reason | None:
    if not wanted.fits(rim):
        message = f"the {wanted.label} RIM is not for {wanted.products[0]} {wanted.version}"
        return Reason(_MISMATCH, message, found=f"{rim.product} {rim.version}")
    measured = report.measurements().get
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
