"""Did NVIDIA sign this GPU's or switch's evidence, and does it match NVIDIA's references?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from keyvouch_attest.errors import Reason
from keyvouch_attest.evidence import NotGenuine, Part, Verified
from keyvouch_attest.nvidia.common import weigh_common
from keyvouch_attest.nvidia.device import SWITCH, Device, verify_device
from keyvouch_attest.nvidia.firmware import Firmware, read_firmware
from keyvouch_attest.nvidia.matching import Findings
from keyvouch_attest.nvidia.ocsp import Standing, standing_of, weigh_own
from keyvouch_attest.nvidia.report import Field, Report, parse_report
from keyvouch_attest.pki.der import verifies_pair
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import refusal


@dataclass(frozen=True, kw_only=True)
class VerifiedNvidia(Verified):
    kind = "nvidia"

    is_switch: bool
    architecture: str  # "HOPPER", "BLACKWELL" or "LS10"
    driver_version: str | None
    vbios_version: str
    mode: str | None  # "SPT", "MPT" or "PPCIE"
    fwid_checked: bool  # switches and early drivers report no firmware id
    rims_match: bool | None  # None if a RIM is missing and none fails
    rim_failures: tuple[Reason, ...]
    report: Report = field(repr=False)
    device: Device = field(repr=False)
    firmware: Firmware = field(repr=False)

    def claims(self) -> dict[str, Any]:
        claims = _claims(self.report, self.device, self.firmware)
        return claims | {"rims_match": self.rims_match, "simulated": bool(self.simulator_roots)}


def verify_in_steps(part: Part, inquiry: Inquiry) -> Iterator[VerifiedNvidia | None]:
    # 1. Structure only; nothing is believed yet.
    report = parse_report(part.report)
    device = firmware = None
    try:
        # 2. NVIDIA vouches for the device, and the device for these bytes.
        if "chain.pem" not in part.attachments:
            raise refusal("nvidia.certificate_missing", "the device's chain.pem is missing")
        device = verify_device(part.attachments["chain.pem"], inquiry)
        yield None
        _check_report(report, device)
        yield None
        firmware = read_firmware(report, device)
        # 3. Nothing is revoked; and the measurements, against the RIMs.
        chain, rims = _weigh_collateral(part.attachments, report, device, firmware, inquiry)
    except NotGenuine as error:
        rim_failed = any(rule.startswith("nvidia.rim_") for rule in error.rules)
        error.claims = _claims(report, device, firmware) | {
            "rims_match": False if rim_failed else None,
            "simulated": device is not None and device.root in inquiry.simulator_roots,
        }
        raise
    yield VerifiedNvidia(
        identity=device.pdi,
        nonce=report.nonce,
        simulator_roots=inquiry.simulator_roots & {device.root, *rims.roots},
        unchecked=(*chain.unchecked, *rims.unchecked),
        collateral=(*chain.collateral, *rims.collateral),
        is_switch=device.architecture == SWITCH,
        architecture=device.architecture,
        driver_version=firmware.driver_version,
        vbios_version=firmware.vbios_version,
        mode=firmware.mode,
        fwid_checked=Field.FWID in report.fields,
        rims_match=rims.match,
        rim_failures=tuple(rims.failures),
        report=report,
        device=device,
        firmware=firmware,
    )


def _check_report(report: Report, device: Device) -> None:
    if not verifies_pair(device.key, report.r, report.s, report.signed):
        raise refusal("nvidia.report_signature", "the report is not signed by the device's key")
    fwid = report.fields.get(Field.FWID, device.fwid)
    if fwid != device.fwid:
        message = "the report's firmware id is not the one in the device's certificate"
        raise refusal("nvidia.fwid", message, fwid.hex())


def _weigh_collateral(
    files: Mapping[str, bytes], report: Report, device: Device, firmware: Firmware, inquiry: Inquiry
) -> tuple[Standing, Findings]:
    responses = [body for name, body in files.items() if name.startswith("ocsp/")]
    own, others = weigh_own(device.subjects[0], responses, inquiry)
    authorities, rims, _, _ = weigh_common(files, others, report, device, firmware, inquiry)
    chain = standing_of(device.subjects, (own, *authorities), "the device's chain", inquiry.advice)
    if chain.revocations or rims.revocations:
        revoking = (item for item in chain.collateral + rims.collateral if item.revokes)
        raise NotGenuine(dict.fromkeys(chain.revocations + rims.revocations), collateral=revoking)
    return chain, rims


def _claims(report: Report, device: Device | None, firmware: Firmware | None) -> dict[str, Any]:
    """As much as is known when verification ends."""
    claims: dict[str, Any] = {"nonce": report.nonce.hex()}
    if device:
        claims |= {
            "architecture": device.architecture,
            "hwmodel": device.hwmodel,
            "pdi": device.pdi,
            "ueid": str(device.ueid),
            "fwid": device.fwid.hex(),
        }
    if device is None or firmware is None:
        return claims
    claims |= {
        "driver_version": firmware.driver_version,
        "vbios_version": firmware.vbios_version,
        "vbios_rim_id": firmware.vbios_rim_id,
        "measurement_count": len(report.measurements()),
        "opaque_field_ids": sorted(report.fields),
        "trailing_bytes": report.trailing_bytes,
    }
    if device.architecture == SWITCH:
        return claims | {"gpu_pdis": list(firmware.peers)}
    claims |= {
        "driver_rim_id": firmware.driver_rim_id,
        "feature_flag": firmware.feature_flag,
        "protected_pcie": firmware.protected_pcie,
    }
    if Field.SWITCH_PDIS in report.fields:
        claims["switch_pdis"] = list(firmware.peers)
    return claims
