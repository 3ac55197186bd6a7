"""AMD SEV-SNP guests on Milan, Genoa and Turin."""

from keyvouch_attest.snp.report import Cpuid, Report
from keyvouch_attest.snp.verify import VerifiedSnp, verify_snp

__all__ = ["Cpuid", "Report", "VerifiedSnp", "verify_snp"]
