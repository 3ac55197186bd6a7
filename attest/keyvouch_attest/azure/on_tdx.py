"""An Azure confidential VM on Intel TDX."""

from keyvouch_attest.azure import layout
from keyvouch_attest.azure.verify import VerifiedAzureTdx, hcl_report, required, verify_vtpm
from keyvouch_attest.evidence import Part, Trust
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.tdx.verify import verify_tdx


def verify_azure_tdx(part: Part, trust: Trust, inquiry: Inquiry) -> VerifiedAzureTdx:
    # The TDREPORT inside the HCL report is never read: only its own machine can check it.
    report = hcl_report(part, layout.REPORT_TYPE_TDX)
    hardware = verify_tdx(required(part, layout.TD_QUOTE_FILE), part.attachments, trust, inquiry)
    return verify_vtpm(VerifiedAzureTdx, part, report, hardware, inquiry)
