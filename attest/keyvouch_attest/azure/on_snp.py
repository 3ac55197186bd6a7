"""An Azure confidential VM on AMD SEV-SNP."""

from keyvouch_attest.azure import layout
from keyvouch_attest.azure.verify import VerifiedAzureSnp, hcl_report, verify_vtpm
from keyvouch_attest.evidence import Part
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import refusal
from keyvouch_attest.snp import verify_snp


def verify_azure_snp(part: Part, inquiry: Inquiry) -> VerifiedAzureSnp:
    report = hcl_report(part, layout.REPORT_TYPE_SNP)
    hardware = verify_snp(Part("snp", report.hardware_report, part.attachments), inquiry)
    # The guest shares the paravisor's launch measurement. Only the VMPL tells them apart.
    if vmpl := hardware.report.vmpl:
        raise refusal("azure.vmpl", "the SNP report was not asked for by the paravisor", vmpl)
    return verify_vtpm(VerifiedAzureSnp, part, report, hardware, inquiry)
