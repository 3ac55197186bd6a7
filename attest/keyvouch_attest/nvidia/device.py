"""The device's certificate chain: leaf, device, provisioner, family, root."""

import re
import sys
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat import asn1

from keyvouch_attest.framing import sha256
from keyvouch_attest.nvidia.ocsp import Subject, subjects
from keyvouch_attest.pki.cache import FLEET, Cache
from keyvouch_attest.pki.certificates import Certificate, Role, Validity
from keyvouch_attest.pki.der import items_in, members, split
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import parsing, refusal

SWITCH = "LS10"
DEVICE_ROOT = "a90c4eb5acfd3e3d03a25db6a26b84f720ad0503196c627c21ddd48dd85b06a4"

_ROLE = Role("nvidia.", "the device's certificate chain", pinned={DEVICE_ROOT})
_LENGTH = 5
_ARCHITECTURES = {r"GH100": "HOPPER", r"GB\d[0-9A-Z]{2}": "BLACKWELL", r"LS10": SWITCH}
_COMPOSITE_DEVICE_ID, _DICE_TCB_INFO = "2.23.133.5.4.1", "2.23.133.5.4.1.1"


@dataclass(frozen=True, slots=True)
class Device:
    """What NVIDIA certifies of one device running one firmware."""

    root: str
    key: bytes
    validity: Validity
    architecture: str
    family: str  # GH100, GB100, LS10...
    hwmodel: str
    pdi: str
    ueid: int
    fwid: bytes
    subjects: tuple[Subject, ...]  # its own certificate, then its CAs
    authorities: str  # digest of what was signed in its CAs and root


_devices: Cache[Device] = Cache(FLEET)


def verify_device(chain_file: bytes, inquiry: Inquiry) -> Device:
    key = sha256(chain_file)
    device = _devices.get(key)
    if device is None:
        chain = _verify_links(chain_file, inquiry)
        device = _devices.put(key, chain[0].content, _describe(chain))
    _ROLE.check_root(device.root, inquiry)
    _ROLE.check_dates(device.validity, inquiry)
    return device


def _verify_links(chain_file: bytes, inquiry: Inquiry) -> list[Certificate]:
    with parsing(_ROLE.rule, _ROLE.what):
        ders = split(chain_file)
    # A device's own key is a CA, so a longer chain would let it certify other devices.
    if len(ders) != _LENGTH:
        raise refusal(_ROLE.rule, f"{_ROLE.what} does not have {_LENGTH} certificates", len(ders))
    authorities = _ROLE.shared_chain(ders[2:], inquiry)
    device = _ROLE.issued(ders[1], authorities[0])
    chain = [_ROLE.issued(ders[0], device), device, *authorities]
    _ROLE.check_signer(chain)
    return chain


def _describe(chain: list[Certificate]) -> Device:
    # The device names its own leaf, so model and identity come from the certificate above it.
    leaf, device = chain[:2]
    family = device.name.partition(" ")[0].replace("_", "")
    known = (name for pattern, name in _ARCHITECTURES.items() if re.fullmatch(pattern, family))
    architecture = next(known, None)
    if architecture is None:
        raise refusal("nvidia.architecture", "the device is of an unknown family", device.name)
    with parsing(_ROLE.rule, "the firmware id in the device's certificate"):
        fwid = _fwid(leaf)
    return Device(
        root=leaf.root,
        key=leaf.key,
        validity=Validity.common(chain),
        architecture=architecture,
        family=sys.intern(family),
        hwmodel=sys.intern(device.name),
        pdi=f"{device.serial % (1 << 64):016x}",
        ueid=leaf.serial,
        fwid=fwid,
        subjects=subjects(chain[1:]),
        authorities=sys.intern(sha256(b"".join(each.content for each in chain[2:])).hex()),
    )


@asn1.sequence
class _Fwid:
    algorithm: x509.ObjectIdentifier
    digest: bytes


def _fwid(leaf: Certificate) -> bytes:
    if tcb_info := leaf.vendor_extensions.get(_DICE_TCB_INFO):
        (fwids,) = (field for field in members(tcb_info) if field.tag_bytes == b"\xa6")
        return items_in(bytes(fwids.data))[0].parse(_Fwid).digest
    return members(leaf.vendor_extensions[_COMPOSITE_DEVICE_ID])[2].parse(_Fwid).digest
