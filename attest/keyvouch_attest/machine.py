"""A CPU and its devices, verified as one machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from keyvouch_attest import limits
from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import Collateral, Evidence, NotGenuine, Part, Trust, Verified
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import refusal
from keyvouch_attest.platforms import CpuPlatform, by_accelerator
from keyvouch_attest.verifier import platform_for

CPU = "cpu"


@dataclass(frozen=True)
class VerifiedMachine:
    cpu: Verified
    devices: tuple[Verified, ...]

    @property
    def parts(self) -> tuple[Verified, ...]:
        return (self.cpu, *self.devices)

    @property
    def hardware_ids(self) -> frozenset[str]:
        return frozenset(part.hardware_id for part in self.parts if part.hardware_id)

    @property
    def simulator_roots(self) -> frozenset[str]:
        return frozenset(root for part in self.parts for root in part.simulator_roots)

    @property
    def unchecked(self) -> tuple[Reason, ...]:
        named = zip((CPU, *_device_subjects(len(self.devices))), self.parts, strict=True)
        return tuple(reason.about(subject) for subject, part in named for reason in part.unchecked)


def verify_machine(evidence: Evidence, trust: Trust) -> VerifiedMachine:
    """Raise one NotGenuine with every part's reasons. The caller checks the nonces."""
    cpu, *devices = verify_parts(evidence.cpu, evidence.devices, trust).values()
    return VerifiedMachine(cpu, tuple(devices))


def verify_parts(cpu: Part | None, devices: Sequence[Part], trust: Trust) -> dict[str, Verified]:
    """The same for parts that may lack a CPU. The result, and an error's claims, go by subject."""
    if len(devices) > limits.DEVICES:
        raise refusal("devices.too_many", f"more than {limits.DEVICES} devices", len(devices))
    parts = {CPU: cpu} if cpu else {}
    parts.update(zip(_device_subjects(len(devices)), devices, strict=True))
    verified: dict[str, Verified] = {}
    reasons: list[Reason] = []
    claims: dict[str, Any] = {}
    revocations: list[Collateral] = []
    for subject, outcome in _outcomes(parts, trust).items():
        if isinstance(outcome, NotGenuine):
            reasons += [reason.about(subject) for reason in outcome.reasons]
            claims[subject] = outcome.claims
            revocations += outcome.collateral
        else:
            verified[subject] = outcome
    if not reasons:
        reasons += _check_devices({name: each for name, each in verified.items() if name != CPU})
    if not reasons:
        return verified
    for subject, genuine in verified.items():
        claims[subject] = genuine.claims()
        revocations += [item for item in genuine.collateral if item.revokes]
    raise NotGenuine(reasons, {name: claims[name] for name in parts}, dict.fromkeys(revocations))


def _device_subjects(count: int) -> list[str]:
    return [f"device {number}" for number in range(count)]


def _outcomes(parts: dict[str, Part], trust: Trust) -> dict[str, Verified | NotGenuine]:
    """Every part takes its first step before any takes its second."""
    inquiry = Inquiry(trust)
    pending = {subject: _steps(subject, part, trust, inquiry) for subject, part in parts.items()}
    ended: dict[str, Verified | NotGenuine] = {}
    while pending := {subject: steps for subject, steps in pending.items() if subject not in ended}:
        for subject, steps in pending.items():
            try:
                if (result := next(steps)) is not None:
                    ended[subject] = result
            except NotGenuine as error:
                ended[subject] = error
    return {subject: ended[subject] for subject in parts}


def _steps(subject: str, part: Part, trust: Trust, inquiry: Inquiry) -> Iterator[Verified | None]:
    platform = platform_for(part)
    if isinstance(platform, CpuPlatform) != (subject == CPU):
        place = "the CPU's" if subject == CPU else "a device's"
        raise refusal("evidence.misplaced", f"this kind of evidence cannot be {place}", part.kind)
    yield from platform.in_steps(part, trust, inquiry)


def _check_devices(devices: dict[str, Verified]) -> Iterator[Reason]:
    first_seen: dict[str, str] = {}
    first = next(iter(devices), "")
    for subject, device in devices.items():
        earlier = first_seen.setdefault(device.identity, subject)
        if earlier != subject:
            message = f"this is {earlier} again"
            yield Reason("devices.duplicate", message, device.identity, subject=subject)
        if device.nonce != devices[first].nonce:
            message = f"the report answers another nonce than that of {first}"
            yield Reason("devices.nonce", message, device.nonce.hex(), subject=subject)
    for accelerator, alike in by_accelerator(devices.values()).items():
        yield from accelerator.check_together(alike)
