"""An SEV-SNP secure processor."""

import struct
from datetime import datetime
from functools import partial

from keyvouch_attest.evidence import Part
from keyvouch_attest.sim import amd, pki
from keyvouch_attest.sim.models import CPUS
from keyvouch_attest.sim.spec import SnpSpec, Tcb
from keyvouch_attest.sim.vault import Vault
from keyvouch_attest.snp.products import PRODUCTS
from keyvouch_attest.snp.report import (
    _ECDSA_P384_SHA384,
    _POLICY_DEBUG,
    _POLICY_MIGRATE_MA,
    _POLICY_RESERVED_ONE,
    _SCALAR_BYTES,
    REPORT_BYTES,
    SIMULATOR_MARK,
)

_TCB_LAYOUTS = {product.name: product.tcb_layout for product in PRODUCTS}
_POLICY_SMT = 1 << 16
_BODY = struct.Struct("<IIQ32xII8sQI4x64s48s32s48s48x32s32s8s24s64s8s4s4s8sQQ152x")


class Cpu:
    def __init__(self, vault: Vault, spec: SnpSpec) -> None:
        self._vault, self._spec = vault, spec
        self._key = amd.signing_key(vault, spec)
        # Every other period is a multiple of the CRL's.
        self._attachments = amd.CRLS.issuer(partial(amd.attachments, vault, spec))

    def report(self, report_data: bytes, now: datetime) -> Part:
        body = _body(self._spec, self._spec.report_data or report_data)
        halves = pki.sign_raw(self._key, body, bad=self._spec.bad_signature)
        signature = b"".join(half.to_bytes(_SCALAR_BYTES, "little") for half in halves)
        report = (body + signature).ljust(REPORT_BYTES, b"\0")
        return Part("snp", report, dict(self._attachments(now)))


def _tcb(product: str, tcb: Tcb) -> bytes:
    levels = {place: tcb[part] for part, place in _TCB_LAYOUTS[product].items()}
    return bytes(levels.get(place, 0) for place in range(8))


def _body(cpu: SnpSpec, report_data: bytes) -> bytes:
    model, is_vlek = CPUS[cpu.product], cpu.signing_key == "vlek"
    mitigations = model.mitigations if cpu.report_version >= 5 else 0
    allowed = cpu.migration_agent * _POLICY_MIGRATE_MA | cpu.debug * _POLICY_DEBUG
    return _BODY.pack(
        cpu.report_version,
        0,  # guest SVN
        _POLICY_SMT | _POLICY_RESERVED_ONE | allowed,
        cpu.vmpl,
        _ECDSA_P384_SHA384,
        _tcb(cpu.product, cpu.current_tcb),
        model.platform_info | cpu.alias_checked << 5,
        is_vlek << 2,  # key info
        report_data,
        cpu.measurement,
        cpu.host_data,
        cpu.id_key_digest,
        SIMULATOR_MARK + pki.derive(32 - len(SIMULATOR_MARK), "report id", cpu.chip),
        b"\xff" * 32,  # the migration agent's report id
        _tcb(cpu.product, cpu.reported_tcb),
        model.cpuid if cpu.report_version >= 3 else b"",
        b"" if cpu.masked or is_vlek else amd.hardware_id(cpu.product, cpu.chip),
        _tcb(cpu.product, cpu.committed_tcb),
        model.firmware,  # current
        model.firmware,  # committed
        _tcb(cpu.product, cpu.launch_tcb),
        mitigations,  # at launch
        mitigations,  # current
    )
