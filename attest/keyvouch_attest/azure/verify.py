"""Trust on Azure runs from the CPU's vendor to the paravisor, to its vTPM, to the quote.

Any SNP or TDX guest can play the paravisor, so PCRs mean nothing until a policy pins it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from keyvouch_attest.azure import layout
from keyvouch_attest.azure.ak_certificate import check_ak_certificate
from keyvouch_attest.azure.hcl import HclReport, parse_hcl_report, read_claims
from keyvouch_attest.azure.tpm import check_signature, parse_tpm_quote, quoted_pcrs
from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import NotGenuine, Part, Verified
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import refusal

if TYPE_CHECKING:
    from keyvouch_attest.snp import VerifiedSnp  # noqa: F401
    from keyvouch_attest.tdx.verify import VerifiedTdx  # noqa: F401

H = TypeVar("H", bound=Verified)
A = TypeVar("A", bound="VerifiedAzure[Any]")

_NONCE_BYTES = 64
_NO_CERTIFICATE = Reason("azure.ak_certificate", "there is no certificate for the attestation key")


@dataclass(frozen=True, kw_only=True)
class VerifiedAzure(Verified, Generic[H]):
    hardware: H = field(repr=False)  # its measurements are the paravisor's, not the guest's
    tpm_nonce: bytes
    pcrs: Mapping[int, bytes]
    pcr_digest: bytes
    user_data: bytes | None
    vm_configuration: Mapping[str, Any]
    ak_spki_sha256: bytes
    ak_certificate_brought: bool
    ak_uncertified: Reason | None  # why Microsoft is not known to vouch for the key

    @property
    def hardware_id(self) -> str:
        return self.hardware.hardware_id

    @property
    def fresh_report(self) -> bool:
        """Whether the hardware report was made for this nonce, and not at some earlier time."""
        nonce = self.tpm_nonce
        return any(nonce) and self.user_data == nonce.ljust(layout.USER_DATA_BYTES, b"\0")

    def claims(self) -> dict[str, Any]:
        return self.hardware.claims() | {
            "tpm_nonce": self.tpm_nonce.hex(),
            "pcr_selection": sorted(self.pcrs),
            "pcr_digest": self.pcr_digest.hex(),
            "pcrs": {str(index): value.hex() for index, value in self.pcrs.items()},
            "user_data": None if self.user_data is None else self.user_data.hex(),
            "fresh_report": self.fresh_report,
            "vm_configuration": dict(self.vm_configuration),
            "ak_spki_sha256": self.ak_spki_sha256.hex(),
            "ak_certified": self.ak_uncertified is None,
            "simulated": bool(self.simulator_roots),
        }


class VerifiedAzureSnp(VerifiedAzure["VerifiedSnp"]):
    kind = "azure-snp"


class VerifiedAzureTdx(VerifiedAzure["VerifiedTdx"]):
    kind = "azure-tdx"

    def claims(self) -> dict[str, Any]:
        claims = super().claims()
        rtmrs = [claims.pop(f"rtmr{number}") for number in range(4)]
        return claims | {"measurement": claims["mr_td"], "rtmrs": rtmrs}


def required(part: Part, name: str) -> bytes:
    if name not in part.attachments:
        raise refusal("azure.file_missing", f"{name} is missing")
    return part.attachments[name]


def hcl_report(part: Part, report_type: int) -> HclReport:
    return parse_hcl_report(required(part, layout.HCL_REPORT_FILE), report_type)


def verify_vtpm(
    result: type[A], part: Part, report: HclReport, hardware: Verified, inquiry: Inquiry
) -> A:
    """The steps above a hardware report that is already verified."""
    try:
        # 1. The hardware vouches for the claims, and so for the attestation key.
        claims = read_claims(report, hardware.nonce)
        # 2. That key vouches for the quote, and the quote for the PCRs.
        quote = parse_tpm_quote(part.report)
        check_signature(part.report, required(part, layout.TPM_SIGNATURE_FILE), claims.ak.key)
        pcrs = quoted_pcrs(quote, required(part, layout.PCRS_FILE))
    except NotGenuine as error:
        revocations = (item for item in hardware.collateral if item.revokes)
        raise NotGenuine(error.reasons, hardware.claims(), revocations) from None
    ak_roots, uncertified = _certified(part, claims.ak.spki_sha256, inquiry)
    return result(
        identity=hardware.identity,
        nonce=padded_nonce(quote.nonce),
        simulator_roots=hardware.simulator_roots | inquiry.simulator_roots & ak_roots,
        unchecked=hardware.unchecked,
        collateral=hardware.collateral,
        hardware=hardware,
        tpm_nonce=quote.nonce,
        pcrs=pcrs,
        pcr_digest=quote.pcr_digest,
        user_data=claims.user_data,
        vm_configuration=claims.vm_configuration,
        ak_spki_sha256=claims.ak.spki_sha256,
        ak_certificate_brought=uncertified is not _NO_CERTIFICATE,
        ak_uncertified=uncertified,
    )


def padded_nonce(nonce: bytes) -> bytes:
    """64 bytes. The last marks any length but a job's, so no two nonces come out alike."""
    mark = 0 if len(nonce) == layout.BINDING_BYTES else 0x80 | len(nonce)
    return nonce.ljust(_NONCE_BYTES - 1, b"\0") + bytes([mark])


def _certified(part: Part, ak: bytes, inquiry: Inquiry) -> tuple[set[str], Reason | None]:
    """Azure has issuers that are not pinned here, so only a policy makes a failure count."""
    files = [*filter(None, map(part.attachments.get, layout.AK_CERTIFICATE_FILES))]
    if not files:
        return set(), _NO_CERTIFICATE
    try:
        return {check_ak_certificate(files, ak, inquiry)}, None
    except NotGenuine as error:
        cause = error.reasons[0]
        return set(), Reason(_NO_CERTIFICATE.rule, cause.message, cause.found)
