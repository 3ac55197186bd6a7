"""The things that can be wrong with a simulated machine, each a change to its spec."""

from collections.abc import Collection
from enum import StrEnum
from typing import Self

from keyvouch_attest.errors import InputError
from keyvouch_attest.sim import changes
from keyvouch_attest.sim.changes import (
    Change,
    azure,
    cpu,
    gpu,
    inverted,
    older,
    other_chip,
    other_peer,
    repeated,
    rtmr,
    snp,
    switch,
    tdx,
    tdx_v5,
    vcek,
    with_gpus,
    with_switches,
)
from keyvouch_attest.sim.spec import Spec

_UNBOUND = b"unbound!"


class Fault(StrEnum):
    """One thing that is wrong. Several are applied in the order of this list."""

    description: str
    change: Change

    def __new__(cls, value: str, description: str, change: Change) -> Self:
        fault = str.__new__(cls, value)
        fault._value_, fault.description, fault.change = value, description, change
        return fault

    # The guest
    DEBUG = "debug", "the host may debug the guest", cpu(debug=True)
    MIGRATION_AGENT = "migration-agent", "the guest may be migrated", cpu(migration_agent=True)
    WRONG_VMPL = "wrong-vmpl", "the report was requested at VMPL 2", snp(vmpl=2)
    WRONG_MEASUREMENT = (
        "wrong-measurement",
        "another image was launched",
        azure(image=inverted("image")) | cpu(measurement=inverted("measurement")),
    )
    WRONG_HOST_DATA = (
        "wrong-host-data",
        "the host gave other launch data",
        cpu(host_data=inverted("host_data")),
    )
    WRONG_REPORT_DATA = (
        "wrong-report-data",
        "the CPU report ignores the binding",
        azure(nonce=_UNBOUND * 4) | cpu(report_data=_UNBOUND * 8),
    )

    # The processor
    OLD_FIRMWARE = (
        "old-firmware",
        "the reported firmware is old",
        older("reported_tcb") | tdx(platform_status="OutOfDate"),
    )
    OLD_COMMITTED_FIRMWARE = (
        "old-committed-firmware",
        "the host can roll back to old SNP firmware",
        older("committed_tcb"),
    )
    OLD_LAUNCH_FIRMWARE = (
        "old-launch-firmware",
        "the guest was launched on old firmware",
        older("launch_tcb") | tdx_v5(launch_module_status="OutOfDate"),
    )
    NO_ALIAS_CHECK = (
        "no-alias-check",
        "memory was not checked for aliases",
        snp(alias_checked=False),
    )
    MASKED_CHIP_ID = "masked-chip-id", "the host hides the chip id", vcek(masked=True)
    OTHER_CHIP = (
        "other-chip",
        "the guest runs on another genuine chip",
        vcek(chip=other_chip) | tdx(chip=other_chip),
    )
    BAD_CPU_SIGNATURE = (
        "bad-cpu-signature",
        "the CPU report's signature is wrong",
        cpu(bad_signature=True),
    )
    VCEK_OTHER_TCB = (
        "vcek-other-tcb",
        "the signing key is certified for other firmware",
        snp(certified_tcb=changes.neighbouring_tcb),
    )
    VCEK_OTHER_CHIP = (
        "vcek-other-chip",
        "the signing key is certified for another chip",
        vcek(certified_chip=other_chip),
    )
    EXPIRED_VCEK = "expired-vcek", "the signing key's certificate has expired", snp(expired=True)
    REVOKED_ASK = "revoked-ask", "the chain has a revoked intermediate", snp(crl="revoked")
    MISSING_CRL = "missing-crl", "the CRL is missing", cpu(crl="missing")
    STALE_CRL = "stale-crl", "the CRL is past its next update", cpu(crl="stale")
    FORGED_CRL = "forged-crl", "the CRL is not signed by its issuer", cpu(crl="forged")
    UNTRUSTED_CPU_ROOT = (
        "untrusted-cpu-root",
        "the CPU's chain ends in an unknown root",
        cpu(untrusted=True),
    )

    # TDX
    WRONG_RTMR0 = "wrong-rtmr0", "the firmware was configured otherwise", rtmr(0)
    WRONG_RTMR1 = "wrong-rtmr1", "another kernel was booted", rtmr(1)
    WRONG_RTMR2 = "wrong-rtmr2", "the kernel got another command line", rtmr(2)
    WRONG_RTMR3 = "wrong-rtmr3", "something else was measured at run time", rtmr(3)
    CCEL_MISMATCH = (
        "ccel-mismatch",
        "the event log does not replay to RTMR1",
        changes.plain_tdx(ccel="mismatched"),
    )
    PROFILING = "profiling", "the host may profile the guest", tdx(profiling=True)
    SEPT_VE = (
        "sept-ve",
        "the host may raise exceptions on private pages",
        tdx(sept_ve_disabled=False),
    )
    SERVICE_TD = "service-td", "a service TD is bound to the guest", tdx_v5(service_td=True)
    SW_HARDENING_NEEDED = (
        "sw-hardening-needed",
        "the platform needs mitigations in software",
        tdx(platform_status="SWHardeningNeeded"),
    )
    CONFIGURATION_NEEDED = (
        "configuration-needed",
        "the platform needs another configuration",
        tdx(platform_status="ConfigurationNeeded"),
    )
    CONFIGURATION_AND_SW_HARDENING_NEEDED = (
        "configuration-and-sw-hardening-needed",
        "the platform needs both",
        tdx(platform_status="ConfigurationAndSWHardeningNeeded"),
    )
    OLD_FIRMWARE_CONFIGURATION_NEEDED = (
        "old-firmware-configuration-needed",
        "the firmware is old, and needs another configuration",
        tdx(platform_status="OutOfDateConfigurationNeeded"),
    )
    REVOKED_TCB = (
        "revoked-tcb",
        "the platform's firmware level is revoked",
        tdx(platform_status="Revoked"),
    )
    UNKNOWN_TCB = (
        "unknown-tcb",
        "the platform's firmware is below every listed level",
        tdx(platform_status=None),
    )
    OLD_TDX_MODULE = "old-tdx-module", "the TDX module is old", tdx(module_status="OutOfDate")
    WRONG_TDX_MODULE = (
        "wrong-tdx-module",
        "the TDX module has another signer",
        tdx(foreign_module=True),
    )
    OLD_QE = "old-qe", "the quoting enclave is old", tdx(qe_status="OutOfDate")
    WRONG_QE = "wrong-qe", "the quoting enclave has another signer", tdx(qe="foreign")
    DEBUG_QE = "debug-qe", "the host may debug the quoting enclave", tdx(qe="debug")
    BAD_QE_SIGNATURE = (
        "bad-qe-signature",
        "the QE report's signature is wrong",
        tdx(qe="bad signature"),
    )
    UNBOUND_ATTESTATION_KEY = (
        "unbound-attestation-key",
        "the QE report vouches for another key",
        tdx(qe="unbound"),
    )
    EXPIRED_PCK = "expired-pck", "the PCK certificate has expired", tdx(expired=True)
    REVOKED_PCK = "revoked-pck", "the PCK certificate is revoked", tdx(crl="revoked")
    REVOKED_PCK_CA = "revoked-pck-ca", "the PCK CA is revoked", tdx(revoked_authority="PCK CA")
    REVOKED_TCB_SIGNER = (
        "revoked-tcb-signer",
        "the signer of Intel's documents is revoked",
        tdx(revoked_authority="TCB signer"),
    )
    MISSING_ROOT_CRL = "missing-root-crl", "the root's CRL is missing", tdx(root_crl="missing")
    STALE_ROOT_CRL = (
        "stale-root-crl",
        "the root's CRL is past its next update",
        tdx(root_crl="stale"),
    )
    FORGED_ROOT_CRL = (
        "forged-root-crl",
        "the root's CRL is not signed by the root",
        tdx(root_crl="forged"),
    )
    OLD_EVALUATION_NUMBER = (
        "old-evaluation-number",
        "the documents predate Intel's last TCB recovery",
        tdx(evaluation_number=lambda part: part.evaluation_number - 1),
    )
    MISSING_TCB_INFO = "missing-tcb-info", "the TCB info is missing", tdx(tcb_info="missing")
    STALE_TCB_INFO = "stale-tcb-info", "the TCB info is past its next update", tdx(tcb_info="stale")
    FORGED_TCB_INFO = (
        "forged-tcb-info",
        "the TCB info was edited after signing",
        tdx(tcb_info="forged"),
    )
    SWAPPED_TCB_INFO = (
        "swapped-tcb-info",
        "the TCB info is authentic, for another FMSPC",
        tdx(tcb_info="swapped"),
    )
    MISSING_QE_IDENTITY = (
        "missing-qe-identity",
        "the QE identity is missing",
        tdx(qe_identity="missing"),
    )
    STALE_QE_IDENTITY = (
        "stale-qe-identity",
        "the QE identity is past its next update",
        tdx(qe_identity="stale"),
    )
    FORGED_QE_IDENTITY = (
        "forged-qe-identity",
        "the QE identity was edited after signing",
        tdx(qe_identity="forged"),
    )
    SWAPPED_QE_IDENTITY = (
        "swapped-qe-identity",
        "the QE identity is authentic, for SGX's enclave",
        tdx(qe_identity="swapped"),
    )

    # Azure
    WRONG_PARAVISOR = (
        "wrong-paravisor",
        "someone else's paravisor was launched",
        changes.snp_paravisor(
            measurement=inverted("measurement"), id_key_digest=inverted("id_key_digest")
        )
        | changes.paravisor(measurement=inverted("measurement")),
    )
    WRONG_PCR = "wrong-pcr", "PCR 7 holds another Secure Boot state", azure(altered_pcrs=(7,))
    UNSELECTED_PCR = "unselected-pcr", "the quote leaves out PCR 4", azure(unselected_pcrs=(4,))
    PCR_DIGEST_MISMATCH = (
        "pcr-digest-mismatch",
        "the PCR values are not the quoted ones",
        azure(pcrs_match_digest=False),
    )
    NO_SECURE_BOOT = (
        "no-secure-boot",
        "the host has turned Secure Boot off",
        azure(secure_boot=False),
    )
    UNBOUND_VTPM_KEY = (
        "unbound-vtpm-key",
        "the CPU report does not vouch for the vTPM's key",
        azure(key_bound=False),
    )
    QUOTE_FROM_OTHER_VM = (
        "quote-from-other-vm",
        "another VM's vTPM made the quote",
        azure(quoting_vm=lambda part: f"{part.vm}/other"),
    )
    BAD_QUOTE_SIGNATURE = (
        "bad-quote-signature",
        "the TPM quote's signature is wrong",
        azure(bad_signature=True),
    )
    STALE_PARAVISOR_REPORT = (
        "stale-paravisor-report",
        "the CPU report dates from boot",
        azure(fresh_report=False),
    )

    # GPUs
    MISSING_GPU = "missing-gpu", "one GPU is gone", with_gpus(gpus=lambda spec: spec.gpus[:-1])
    DUPLICATE_GPU = (
        "duplicate-gpu",
        "one GPU is listed twice",
        with_gpus(gpus=lambda spec: repeated(spec.gpus)),
    )
    WRONG_GPU_NONCE = "wrong-gpu-nonce", "one GPU answers another nonce", gpu(nonce=_UNBOUND * 4)
    BAD_GPU_SIGNATURE = "bad-gpu-signature", "one GPU's signature is wrong", gpu(bad_signature=True)
    WRONG_FWID = "wrong-fwid", "one GPU's firmware id is not its certificate's", gpu(fwid="wrong")
    NO_FWID = "no-fwid", "one GPU reports no firmware id", gpu(fwid="missing")
    OLD_DRIVER = (
        "old-driver",
        "the driver is old, and matches its own RIM",
        with_gpus(gpus=changes.old_driver),
    )
    OLD_VBIOS = (
        "old-vbios",
        "one GPU's VBIOS is old, and matches its own RIM",
        gpu(vbios_version=changes.old_vbios),
    )
    GPU_MEASUREMENT = (
        "gpu-measurement",
        "one GPU has a measurement that its RIM does not list",
        gpu(bad_measurement=True),
    )
    WRONG_RIM = (
        "wrong-rim",
        "one GPU brings the authentic RIM of another driver",
        gpu(driver_rim_version=changes.other_driver),
    )
    FORGED_RIM = (
        "forged-rim",
        "one GPU's driver RIM was edited after signing",
        gpu(driver_rim="forged"),
    )
    MISSING_RIM = "missing-rim", "one GPU brings no driver RIM", gpu(driver_rim="missing")
    EXPIRED_RIM_SIGNER = (
        "expired-rim-signer",
        "one GPU's driver RIM has an expired signer",
        gpu(driver_rim="expired"),
    )
    REVOKED_RIM_SIGNER = (
        "revoked-rim-signer",
        "one GPU's driver RIM has a revoked signer",
        gpu(driver_rim="revoked"),
    )
    UNTRUSTED_RIM_ROOT = (
        "untrusted-rim-root",
        "one GPU's driver RIM ends in an unknown root",
        gpu(driver_rim="untrusted"),
    )
    REVOKED_GPU = "revoked-gpu", "one GPU's certificate is revoked", gpu(ocsp="revoked")
    HELD_GPU = "held-gpu", "one GPU's certificate is on hold", gpu(ocsp="held")
    MISSING_OCSP = "missing-ocsp", "one GPU brings no OCSP answer about itself", gpu(ocsp="missing")
    STALE_OCSP = "stale-ocsp", "one GPU's OCSP answer is past its next update", gpu(ocsp="stale")
    FORGED_OCSP = "forged-ocsp", "one GPU's OCSP answer comes from an impostor", gpu(ocsp="forged")
    UNTRUSTED_GPU_ROOT = (
        "untrusted-gpu-root",
        "one GPU's chain ends in an unknown root",
        gpu(untrusted=True),
    )
    GPU_DEVTOOLS = (
        "gpu-devtools",
        "the driver says that the GPUs are in DevTools mode",
        with_gpus(devtools=True),
    )
    GPU_CC_OFF = (
        "gpu-cc-off",
        "the driver says that confidential computing is off",
        with_gpus(confidential=False),
    )

    # Several GPUs
    MIXED_MODES = (
        "mixed-modes",
        "one GPU is in single-GPU mode",
        changes.gpu_among_others(mode="spt"),
    )
    GPU_OTHER_SWITCH = (
        "gpu-other-switch",
        "one GPU is linked to a switch that is not attested",
        changes.linked_gpu(peers=other_peer),
    )
    MISSING_SWITCH = (
        "missing-switch",
        "one switch is gone",
        with_switches(switches=lambda spec: spec.switches[:-1]),
    )
    DUPLICATE_SWITCH = (
        "duplicate-switch",
        "one switch is listed twice",
        with_switches(switches=lambda spec: repeated(spec.switches)),
    )
    SWITCH_OTHER_GPU = (
        "switch-other-gpu",
        "one switch is linked to a GPU that is not attested",
        switch(peers=other_peer),
    )
    WRONG_SWITCH_NONCE = (
        "wrong-switch-nonce",
        "one switch answers another nonce",
        switch(nonce=_UNBOUND * 4),
    )
    BAD_SWITCH_SIGNATURE = (
        "bad-switch-signature",
        "one switch's signature is wrong",
        switch(bad_signature=True),
    )
    SWITCH_MEASUREMENT = (
        "switch-measurement",
        "one switch has a measurement that its RIM does not list",
        switch(bad_measurement=True),
    )
    FORGED_SWITCH_RIM = (
        "forged-switch-rim",
        "one switch's RIM was edited after signing",
        switch(vbios_rim="forged"),
    )
    MISSING_SWITCH_RIM = (
        "missing-switch-rim",
        "one switch brings no RIM",
        switch(vbios_rim="missing"),
    )
    REVOKED_SWITCH = "revoked-switch", "one switch's certificate is revoked", switch(ocsp="revoked")


def possible(spec: Spec) -> tuple[Fault, ...]:
    fitting = (fault for fault in Fault if fault.change.fits(spec))
    return tuple(fault for fault in fitting if fault.change.apply(spec) != spec)


def spoil(spec: Spec, faults: Collection[Fault]) -> Spec:
    """Apply faults. One that would do nothing is refused: a test would pass for no reason."""
    for fault in sorted(faults, key=list(Fault).index):
        if not fault.change.fits(spec):
            raise InputError(f"the fault {fault} needs {fault.change.needs}")
        spoiled = fault.change.apply(spec)
        if spoiled == spec:
            raise InputError(f"the fault {fault} would change nothing on this machine")
        spec = spoiled
    return spec
