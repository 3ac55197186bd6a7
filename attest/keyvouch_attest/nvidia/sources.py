"""NVIDIA's RIM and OCSP services: what they are asked, and how their answers are checked."""

import base64
import json
from collections.abc import Mapping

from keyvouch_attest.evidence import Collateral
from keyvouch_attest.framing import digest
from keyvouch_attest.layouts import KIB
from keyvouch_attest.nvidia import ocsp
from keyvouch_attest.nvidia.device import DEVICE_ROOT
from keyvouch_attest.nvidia.matching import admit_rim
from keyvouch_attest.nvidia.rim import RIM, RIM_ROOT
from keyvouch_attest.pki.certificates import Role
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import refusal
from keyvouch_attest.wants import Question, Source, Want

_ISSUERS = Role("nvidia.ocsp_", "an OCSP subject's chain", pinned={DEVICE_ROOT, RIM_ROOT})


def _unwrap_rim(body: bytes, headers: Mapping[str, str]) -> list[bytes]:
    return [base64.b64decode(json.loads(body)["rim"])]


def _check_rim(want: Want, body: bytes, inquiry: Inquiry) -> list[Collateral]:
    rim, item = admit_rim(body, inquiry)
    if item.slot in want.slots:
        for subject in rim.subjects:
            inquiry.need(subject.want(inquiry), lacking=False)
    return [item]


def _ask_ocsp(want: Want) -> Question:
    request = ocsp.request(want.issuers[0], int(want.name, 16))
    return Question("", request, "application/ocsp-request")


def _check_ocsp(want: Want, body: bytes, inquiry: Inquiry) -> list[Collateral]:
    issuer = _ISSUERS.shared_chain(want.issuers, inquiry)[0]
    subject = ocsp.Subject.of(want.name, int(want.name, 16), issuer)
    statuses = ocsp.Statuses([body], {issuer.id: issuer}, inquiry, skip_strangers=False)
    if not statuses.brought_about(subject.slot):
        raise refusal("collateral.other_item", "the OCSP response is about another certificate")
    return statuses.weigh(subject)[1]


SOURCES = (
    Source(
        kind=RIM,
        service="nvidia_rim",
        title="the RIM",
        names=r"NV_[0-9A-Za-z._-]{1,300}",
        limit=384 * KIB,
        ask=lambda want: Question(f"v1/rim/{want.name}"),
        unwrap=_unwrap_rim,
        check=_check_rim,
        files=lambda want, body: {
            "driver-rim.xml" if "_DRIVER_" in want.name else "vbios-rim.xml": body
        },
        cures="nvidia.rim_mismatch",
    ),
    Source(
        kind=ocsp.OCSP,
        service="nvidia_ocsp",
        title="the OCSP status of the certificate",
        names=r"-?[0-9a-f]{1,64}",
        limit=16 * KIB,
        ask=_ask_ocsp,
        check=_check_ocsp,
        files=lambda want, body: {f"ocsp/{digest('slot', *want.slots).hex()[:16]}.der": body},
    ),
)
