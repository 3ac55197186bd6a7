"""What Intel's collateral says of a platform, worked out once for all that are alike.

An earlier result counts only while the brought and stored collateral is byte for byte the same, no
date in it has been passed, and no CRL in it lists the platform. All three are checked each time.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import Collateral
from keyvouch_attest.pki.cache import SHARED, Cache
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.tdx import layout, tcb
from keyvouch_attest.tdx.brought import gather
from keyvouch_attest.tdx.chain import Pck
from keyvouch_attest.tdx.collateral import Dossier
from keyvouch_attest.tdx.quote import Quote

_QE_IDENTITY = slice(layout.QE_FIELDS["report_data"].start)
_RUNNING = layout.BODY_FIELDS["tee_tcb_svn2"]


class Standing(NamedTuple):
    tcb: tcb.Tcb | None
    evaluation: int | None
    unchecked: tuple[Reason, ...]
    collateral: tuple[Collateral, ...]


class _Earlier(NamedTuple):
    question: tuple[object, ...]
    stored: tuple[tuple[str, tuple[bytes, ...]], ...]
    listed: frozenset[int]
    after: datetime
    before: datetime
    standing: Standing

    def holds(self, question: tuple[object, ...], pck: Pck, inquiry: Inquiry) -> bool:
        if not self.after < inquiry.now < self.before or pck.serial in self.listed:
            return False
        for slot, bodies in self.stored:
            if tuple(inquiry.stored(slot)) != bodies:
                return False
        return question == self.question


_earlier: Cache[_Earlier] = Cache(SHARED)


def standing_of(
    quote: Quote, pck: Pck, files: Mapping[str, bytes], least: int | None, inquiry: Inquiry
) -> Standing:
    """`least` is the evaluation number in force."""
    module, running = quote.body[tcb.MODULE_FIELDS], quote.body[_RUNNING]
    qe_report = quote.qe_report[_QE_IDENTITY]
    brought = [*map(files.get, layout.COLLATERAL_FILES)]
    family = pck.root.content, pck.ca.content, pck.fmspc, pck.pce_id, pck.svns, pck.pce_svn
    question = (family, module, running, qe_report, least, brought)
    # These only find a candidate. The end of a signed item is part of its signature.
    alike = b"".join((pck.ca.content, pck.fmspc.encode(), pck.svns, module[:16], running))
    hint = b"".join([alike, qe_report[:16], *[body[-16:] for body in brought if body]])
    earlier = _earlier.get(hint)
    if earlier and earlier.holds(question, pck, inquiry):
        return earlier.standing
    dossier = Dossier(pck, gather(files), least, inquiry)
    standing = _judge(dossier, tcb.Firmware(pck.svns, pck.pce_svn, module, running), qe_report)
    if not standing.unchecked and pck.serial not in dossier.listed:
        after = max(date for date in dossier.dates if date <= inquiry.now)
        before = min(date for date in dossier.dates if date >= inquiry.now)
        stored, listed = tuple(dossier.stored.items()), frozenset(dossier.listed)
        _earlier.put(hint, alike, _Earlier(question, stored, listed, after, before, standing))
    return standing


def _judge(dossier: Dossier, firmware: tcb.Firmware, qe_report: bytes) -> Standing:
    dossier.check_certificates()
    info, identity = dossier.tcb_info(firmware), dossier.qe_identity(qe_report)
    rest = tuple(dossier.unchecked), tuple(dossier.rests_on)
    if info and identity:
        status = tcb.combine(info, firmware, identity, qe_report)
        return Standing(status, min(info.evaluation, identity.evaluation), *rest)
    # One document gives no status, but may be enough for a refusal.
    if info:
        tcb.platform_levels(info, firmware)
    if identity:
        tcb.qe_level(identity, qe_report)
    return Standing(None, None, *rest)
