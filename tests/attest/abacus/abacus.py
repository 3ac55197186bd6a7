"""A made-up accelerator, added as another package would add a real one.

A report is a nonce (32 bytes), a serial number (8), a firmware level (1) and a signature.
"""

from dataclasses import dataclass

from nacl.signing import SigningKey

from keyvouch_attest.documents import Document
from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import NotGenuine, Part, Verified
from keyvouch_attest.layouts import Layout
from keyvouch_attest.platforms import Accelerator
from keyvouch_attest.signatures import is_signed

_MAKER = SigningKey(bytes(32))
_SIGNED_BYTES = 41


def report(nonce, serial, firmware):
    signed = nonce + serial.to_bytes(8) + bytes([firmware])
    return Part("abacus", signed + _MAKER.sign(signed).signature, {})


@dataclass(frozen=True, kw_only=True)
class VerifiedAbacus(Verified):
    kind = "abacus"

    firmware: int

    def claims(self):
        return {"serial": self.identity, "firmware": self.firmware}


class AbacusRules(Document):
    count: int
    min_firmware: int

    def count_failures(self, devices):
        if len(devices) != self.count:
            yield Reason("abacus.count", "the number of abacuses is wrong", str(len(devices)))

    def failures(self, device):
        if device.firmware < self.min_firmware:
            yield Reason("abacus.firmware", "the firmware is too old", str(device.firmware))

    @staticmethod
    def draft(devices):
        return {"count": len(devices), "min_firmware": min(each.firmware for each in devices)}


class Abacus(Accelerator):
    kind = "abacus"
    layout = Layout({}, telltales=("abacus.bin",), report_file="abacus.bin")
    waivable = ("abacus.firmware",)

    def verify(self, part, trust, inquiry):
        signed, signature = part.report[:_SIGNED_BYTES], part.report[_SIGNED_BYTES:]
        if len(signature) != 64 or not is_signed(bytes(_MAKER.verify_key), signed, signature):
            raise NotGenuine([Reason("abacus.signature", "the maker did not sign the report")])
        return VerifiedAbacus(
            identity=signed[32:40].hex(),
            nonce=signed[:32],
            simulator_roots=frozenset(),
            unchecked=(),
            collateral=(),
            firmware=signed[40],
        )

    def rules(self):
        return AbacusRules


PLATFORM = Abacus()
