"""The things that can be wrong with a simulated machine, each a change to its spec."""

from collections.abc import Callable, Collection
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import Any, Self

from keyvouch_attest.errors import InputError
from keyvouch_attest.sim.spec import Spec

Change = Callable[[Spec], Spec]

OLD_DRIVER = "535.104.05"
OTHER_DRIVER = "570.124.06"


def _cpu(**values: Any) -> Change:
    return lambda spec: replace(spec, cpu=replace(spec.cpu, **values))


def _cpu_field(field: str, alter: Callable[[Any], object], source: str | None = None) -> Change:
    return lambda spec: _cpu(**{field: alter(getattr(spec.cpu, source or field))})(spec)


def _inverted(value: bytes) -> bytes:
    return bytes(byte ^ 0xFF for byte in value)


def _older(tcb: dict[str, int]) -> dict[str, int]:
    return tcb | {"snp": tcb["snp"] // 2}


def _neighbour(tcb: dict[str, int]) -> dict[str, int]:
    return tcb | {"microcode": tcb["microcode"] ^ 1}


def _vcek_only(change: Change) -> Change:
    """A VLEK names no chip, and its reports carry no chip id."""
    return lambda spec: change(spec) if spec.cpu.signing_key == "vcek" else spec


def _gpu(**values: Any) -> Change:
    """Spoil the last GPU, which a check that stops at the first would miss."""
    return lambda spec: replace(spec, gpus=(*spec.gpus[:-1], replace(spec.gpus[-1], **values)))


def _missing_gpu(spec: Spec) -> Spec:
    return replace(spec, gpus=spec.gpus[:-1])


def _duplicate_gpu(spec: Spec) -> Spec:
    others = spec.gpus[:-1] or spec.gpus
    return replace(spec, gpus=others + others[:1])


def _old_driver(spec: Spec) -> Spec:
    return replace(spec, gpus=tuple(replace(gpu, driver_version=OLD_DRIVER) for gpu in spec.gpus))


def _old_vbios(spec: Spec) -> Spec:
    return _gpu(vbios_version=f"{spec.gpus[-1].vbios_version[:5]}.30.00.01")(spec)


def _wrong_rim(spec: Spec) -> Spec:
    taken = spec.gpus[-1].driver_version == OTHER_DRIVER
    return _gpu(driver_rim_version=OLD_DRIVER if taken else OTHER_DRIVER)(spec)


class Fault(StrEnum):
    """One thing that is wrong. Several are applied in the order of this list."""

    description: str
    change: Change

    def __new__(cls, value: str, description: str, change: Change) -> Self:
        fault = str.__new__(cls, value)
        fault._value_, fault.description, fault.change = value, description, change
        return fault

    DEBUG = "debug", "the host may debug the guest", _cpu(debug=True)
    MIGRATION_AGENT = (
        "migration-agent",
        "the guest allows a migration agent",
        _cpu(migration_agent=True),
    )
    WRONG_VMPL = "wrong-vmpl", "the report was requested at VMPL 2", _cpu(vmpl=2)
    WRONG_MEASUREMENT = (
        "wrong-measurement",
        "another image was launched",
        _cpu_field("measurement", _inverted),
    )
    WRONG_HOST_DATA = (
        "wrong-host-data",
        "the host gave other launch data",
        _cpu_field("host_data", _inverted),
    )
    OLD_FIRMWARE = (
        "old-firmware",
        "the reported SNP firmware is old",
        _cpu_field("reported_tcb", _older),
    )
    OLD_COMMITTED_FIRMWARE = (
        "old-committed-firmware",
        "the host can roll back to old SNP firmware",
        _cpu_field("committed_tcb", _older),
    )
    OLD_LAUNCH_FIRMWARE = (
        "old-launch-firmware",
        "the guest was launched on old SNP firmware",
        _cpu_field("launch_tcb", _older),
    )
    NO_ALIAS_CHECK = (
        "no-alias-check",
        "memory was not checked for aliases",
        _cpu(alias_checked=False),
    )
    MASKED_CHIP_ID = "masked-chip-id", "the host hides the chip id", _vcek_only(_cpu(masked=True))
    OTHER_CHIP = (
        "other-chip",
        "the guest runs on another genuine chip",
        _vcek_only(_cpu_field("chip", "{}/other".format)),
    )
    WRONG_REPORT_DATA = (
        "wrong-report-data",
        "the CPU report ignores the binding",
        _cpu(report_data=b"unbound!" * 8),
    )
    BAD_CPU_SIGNATURE = (
        "bad-cpu-signature",
        "the CPU report's signature is wrong",
        _cpu(bad_signature=True),
    )
    VCEK_OTHER_TCB = (
        "vcek-other-tcb",
        "the signing key is certified for other firmware",
        _cpu_field("certified_tcb", _neighbour, "reported_tcb"),
    )
    VCEK_OTHER_CHIP = (
        "vcek-other-chip",
        "the signing key is certified for another chip",
        _vcek_only(_cpu_field("certified_chip", "{}/certified".format, "chip")),
    )
    EXPIRED_VCEK = "expired-vcek", "the signing key's certificate has expired", _cpu(expired=True)
    REVOKED_ASK = "revoked-ask", "the chain has a revoked intermediate", _cpu(crl="revoked")
    MISSING_CRL = "missing-crl", "the CRL is missing", _cpu(crl="missing")
    STALE_CRL = "stale-crl", "the CRL is past its next update", _cpu(crl="stale")
    FORGED_CRL = "forged-crl", "the CRL is not signed by the root", _cpu(crl="forged")
    UNTRUSTED_CPU_ROOT = (
        "untrusted-cpu-root",
        "the CPU's chain ends in an unknown root",
        _cpu(untrusted=True),
    )

    # From here on, a fault needs a GPU.
    MISSING_GPU = "missing-gpu", "one GPU is gone", _missing_gpu
    DUPLICATE_GPU = "duplicate-gpu", "one GPU is listed twice", _duplicate_gpu
    WRONG_GPU_NONCE = (
        "wrong-gpu-nonce",
        "one GPU answers another nonce",
        _gpu(nonce=b"unbound!" * 4),
    )
    BAD_GPU_SIGNATURE = (
        "bad-gpu-signature",
        "one GPU's signature is wrong",
        _gpu(bad_signature=True),
    )
    WRONG_FWID = "wrong-fwid", "one GPU's firmware id is not its certificate's", _gpu(fwid="wrong")
    NO_FWID = "no-fwid", "one GPU reports no firmware id", _gpu(fwid="missing")
    OLD_DRIVER = "old-driver", "the driver is old, and matches its own RIM", _old_driver
    OLD_VBIOS = "old-vbios", "one GPU's VBIOS is old, and matches its own RIM", _old_vbios
    GPU_MEASUREMENT = (
        "gpu-measurement",
        "one GPU has a measurement that its RIM does not list",
        _gpu(bad_measurement=True),
    )
    WRONG_RIM = "wrong-rim", "one GPU brings the authentic RIM of another driver", _wrong_rim
    FORGED_RIM = (
        "forged-rim",
        "one GPU's driver RIM was edited after signing",
        _gpu(driver_rim="forged"),
    )
    MISSING_RIM = "missing-rim", "one GPU brings no driver RIM", _gpu(driver_rim="missing")
    EXPIRED_RIM_SIGNER = (
        "expired-rim-signer",
        "one GPU's driver RIM has an expired signer",
        _gpu(driver_rim="expired"),
    )
    REVOKED_RIM_SIGNER = (
        "revoked-rim-signer",
        "one GPU's driver RIM has a revoked signer",
        _gpu(driver_rim="revoked"),
    )
    UNTRUSTED_RIM_ROOT = (
        "untrusted-rim-root",
        "one GPU's driver RIM ends in an unknown root",
        _gpu(driver_rim="untrusted"),
    )
    REVOKED_GPU = "revoked-gpu", "one GPU's certificate is revoked", _gpu(ocsp="revoked")
    HELD_GPU = "held-gpu", "one GPU's certificate is on hold", _gpu(ocsp="held")
    MISSING_OCSP = (
        "missing-ocsp",
        "one GPU brings no OCSP answer about itself",
        _gpu(ocsp="missing"),
    )
    STALE_OCSP = "stale-ocsp", "one GPU's OCSP answer is past its next update", _gpu(ocsp="stale")
    FORGED_OCSP = "forged-ocsp", "one GPU's OCSP answer comes from an impostor", _gpu(ocsp="forged")
    UNTRUSTED_GPU_ROOT = (
        "untrusted-gpu-root",
        "one GPU's chain ends in an unknown root",
        _gpu(untrusted=True),
    )
    GPU_DEVTOOLS = (
        "gpu-devtools",
        "the driver says that the GPUs are in DevTools mode",
        partial(replace, devtools=True),
    )
    GPU_CC_OFF = (
        "gpu-cc-off",
        "the driver says that confidential computing is off",
        partial(replace, confidential=False),
    )


def spoil(spec: Spec, faults: Collection[Fault]) -> Spec:
    """Apply faults. One that would do nothing is refused: a test would pass for no reason."""
    order = list(Fault)
    for fault in sorted(faults, key=order.index):
        if order.index(fault) >= order.index(Fault.MISSING_GPU) and not spec.gpus:
            raise InputError(f"the fault {fault} needs a machine with a GPU")
        spoiled = fault.change(spec)
        if spoiled == spec:
            raise InputError(f"the fault {fault} would change nothing on this machine")
        spec = spoiled
    return spec
