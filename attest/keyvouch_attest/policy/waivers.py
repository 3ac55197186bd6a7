"""A policy's `[[waivers]]`: the only way past a rule that is otherwise always on."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from keyvouch_attest.documents import Document
from keyvouch_attest.evidence import Verified
from keyvouch_attest.policy.fields import Any_, Lowered, Moment, OneOrMore

_Waivable = Literal["snp.debug", "nvidia.rim_mismatch", "nvidia.rim_missing", "nvidia.no_fwid"]
_HardwareId = Annotated[str, Field(pattern="^([0-9a-f]{16}|[0-9a-f]{128})$"), Lowered]


class Waiver(Document):
    rule: Annotated[_Waivable, Lowered]
    hardware: Annotated[OneOrMore[_HardwareId] | None, Any_]
    expires: Moment
    reason: Annotated[str, Field(min_length=1, max_length=1000)]

    def excuses(self, rule: str, part: Verified, now: datetime) -> bool:
        covered = self.hardware is None or part.identity in self.hardware
        return rule == self.rule and covered and now < self.expires
