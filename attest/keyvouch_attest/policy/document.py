"""A whole policy, and its appraisal of a verified machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Self

from pydantic import Field

from keyvouch_attest import limits
from keyvouch_attest.documents import Document
from keyvouch_attest.errors import InputError, Reason
from keyvouch_attest.evidence import Verified
from keyvouch_attest.machine import VerifiedMachine
from keyvouch_attest.nvidia import VerifiedNvidia
from keyvouch_attest.policy.fields import Hex32, Lease, Several, one_of
from keyvouch_attest.policy.gpus import GpuRules
from keyvouch_attest.policy.snp import SnpRules
from keyvouch_attest.policy.waivers import Waiver
from keyvouch_attest.snp import VerifiedSnp


@dataclass(frozen=True)
class Appraisal:
    denials: tuple[Reason, ...] = ()
    pending: tuple[Reason, ...] = ()  # checks that wait for collateral; never a pass
    waived: tuple[Reason, ...] = ()

    @property
    def passed(self) -> bool:
        return not (self.denials or self.pending)

    @classmethod
    def of_all(cls, appraisals: Iterable["Appraisal"]) -> Self:
        each = list(appraisals)
        return cls(
            tuple(reason for one in each for reason in one.denials),
            tuple(reason for one in each for reason in one.pending),
            tuple(reason for one in each for reason in one.waived),
        )


class Policy(Document):
    cpu: Annotated[tuple[SnpRules, ...], Field(min_length=1)]
    gpus: GpuRules
    lease: Lease = timedelta(hours=1)
    with_owners: Several[Hex32] = frozenset()
    simulator_roots: Several[Hex32] = frozenset()
    waivers: tuple[Waiver, ...] = ()

    @classmethod
    def parse(cls, text: str, source: str = "the policy") -> Self:
        if len(text.encode()) > limits.POLICY_BYTES:
            raise InputError(f"{source} is over the limit of {limits.POLICY_BYTES:,} bytes")
        return super().parse(text, source)

    def appraise(self, machine: VerifiedMachine, now: datetime) -> Appraisal:
        """Every rule that the machine fails. Of the `[[cpu]]` entries, the closest one speaks."""
        cpu, devices = typed_parts(machine)
        whole = list(self.gpus.count_failures(devices))
        if unnamed := machine.simulator_roots - self.simulator_roots:
            message = "the policy does not name this simulator"
            expected = one_of(self.simulator_roots)
            whole.append(Reason("policy.simulator", message, one_of(unnamed), expected))
        by_entry = (self._weigh("cpu", cpu, entry.failures(cpu), now) for entry in self.cpu)
        closest = min(by_entry, key=lambda appraisal: len(appraisal.denials))
        by_device = (
            self._weigh(f"device {index}", device, self.gpus.failures(device), now)
            for index, device in enumerate(devices)
        )
        return Appraisal.of_all([closest, Appraisal(tuple(whole)), *by_device])

    def _weigh(
        self, subject: str, part: Verified, failures: Iterable[Reason], now: datetime
    ) -> Appraisal:
        denials: list[Reason] = []
        pending: list[Reason] = []
        waived: list[Reason] = []
        for reasons, unless_waived in ((failures, denials), (part.unchecked, pending)):
            for reason in reasons:
                excused = any(waiver.excuses(reason.rule, part, now) for waiver in self.waivers)
                (waived if excused else unless_waived).append(reason.about(subject))
        return Appraisal(tuple(denials), tuple(pending), tuple(waived))


def typed_parts(machine: VerifiedMachine) -> tuple[VerifiedSnp, list[VerifiedNvidia]]:
    devices = [device for device in machine.devices if isinstance(device, VerifiedNvidia)]
    if not isinstance(machine.cpu, VerifiedSnp) or len(devices) != len(machine.devices):
        raise InputError("policies have no rules for a part of this machine")
    return machine.cpu, devices
