"""Azure confidential VMs: the paravisor's report, and a quote by the vTPM key that it names."""

import json
import time

from keyvouch.collectors.system import System, try_again
from keyvouch.collectors.tpm import Tpm
from keyvouch_attest.azure import layout
from keyvouch_attest.azure.hcl import parse_hcl_report
from keyvouch_attest.errors import InputError
from keyvouch_attest.evidence import NotGenuine, Part

_ASSET_TAG_FILE = "sys/class/dmi/id/chassis_asset_tag"
_AZURE_ASSET_TAG = b"7783-7084-3265-9085-8269-3286-77"
_REPORT_DATA_OFFSETS = {layout.REPORT_TYPE_SNP: 0x50, layout.REPORT_TYPE_TDX: 0x80}
_REPORTED_TCB = slice(0x180, 0x188)
# The paravisor renews its report when it is read, but at most once in two seconds.
_RENEWAL_SECONDS, _POLL_SECONDS = 10.0, 0.25


class Paravisor:
    def __init__(self, system: System) -> None:
        self._system, self._tpm = system, Tpm(system)

    def is_present(self) -> bool:
        tag = self._system.root / _ASSET_TAG_FILE
        if not (self._tpm.device.exists() and tag.exists()):
            return False
        if tag.read_bytes().strip() != _AZURE_ASSET_TAG:
            return False
        # Reading the report now would make the one that we need wait for the next renewal.
        with self._tpm.turn():
            return layout.NV_HCL_REPORT in self._tpm.indexes()

    def report(self, report_data: bytes) -> Part:
        with self._tpm.turn():
            hcl = self._fresh_report(report_data)
            quote = self._tpm.quote(layout.AK_HANDLE, report_data[: layout.BINDING_BYTES])
        pcrs = {"sha256": {str(index): value.hex() for index, value in enumerate(quote.pcrs)}}
        files = {
            layout.HCL_REPORT_FILE: hcl,
            layout.TPM_SIGNATURE_FILE: quote.signature,
            layout.PCRS_FILE: json.dumps(pcrs).encode(),
        }

        from keyvouch.collectors import azure_metadata  # only now is this known to be Azure

        address, hardware = self._system.azure_metadata, hcl[layout.HARDWARE_REPORT]
        if _report_type(hcl) == layout.REPORT_TYPE_SNP:
            files |= azure_metadata.amd_certificates(address, hardware[_REPORTED_TCB])
            return Part("azure-snp", quote.message, files)
        td_quote = azure_metadata.td_quote(address, hardware[: layout.TDREPORT_BYTES])
        return Part("azure-tdx", quote.message, files | {layout.TD_QUOTE_FILE: td_quote})

    def _fresh_report(self, user_data: bytes) -> bytes:
        """With the binding in it, so that the firmware versions are today's and not the boot's."""
        if layout.NV_USER_DATA not in self._tpm.indexes():
            self._tpm.define(layout.NV_USER_DATA, layout.USER_DATA_BYTES)
        deadline = time.monotonic() + _RENEWAL_SECONDS
        while time.monotonic() < deadline:
            self._tpm.write(layout.NV_USER_DATA, user_data)  # each time: other software shares it
            report = self._tpm.read(layout.NV_HCL_REPORT)
            if _carries(report, user_data):
                return report
            time.sleep(_POLL_SECONDS)
        raise try_again("guest.report_stale", "Azure's paravisor did not renew its report")


def _carries(hcl: bytes, user_data: bytes) -> bool:
    report_type = _report_type(hcl)
    try:
        report = parse_hcl_report(hcl, report_type)
    except NotGenuine as error:
        raise InputError(f"cannot use the paravisor's report: {error.reasons[0]}") from None
    # The index is read in pieces, so a renewal meanwhile would leave halves of two reports.
    whole = report.hardware_report.startswith(report.report_data, _REPORT_DATA_OFFSETS[report_type])
    return whole and user_data.hex().encode() in report.claims.lower()


def _report_type(hcl: bytes) -> int:
    padded = hcl.ljust(layout.CLAIMS_OFFSET, b"\0")
    report_type: int = layout.RUNTIME_HEADER.unpack_from(padded, layout.RUNTIME_OFFSET)[2]
    if report_type not in _REPORT_DATA_OFFSETS:
        raise InputError(
            "no TEE to collect evidence from: this Azure VM is not confidential "
            f"(its report is of type {report_type}, not SEV-SNP or TDX)"
        )
    return report_type
