"""Azure's paravisor, on either CPU, and the vTPM that it hosts."""

import base64
import hashlib
import json
import struct
import uuid
from datetime import datetime
from functools import lru_cache

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from keyvouch_attest.azure import layout
from keyvouch_attest.evidence import Part
from keyvouch_attest.sim import microsoft, pki
from keyvouch_attest.sim.cpu import Cpu
from keyvouch_attest.sim.spec import AzureSpec
from keyvouch_attest.sim.tdx import TrustDomain

_KEY_BYTES = 256
_SHA256_BANK, _SHA256_CLAIMS = 0x000B, 1
_IMAGE_PCRS = (4, 9, 11)  # boot binaries, files, unified kernel image
_DYNAMIC_PCRS = range(17, 23)  # all ones until a dynamic launch
_VTPM_FIRMWARE = 0x2020031200120003


class Paravisor:
    def __init__(self, seed: bytes, spec: AzureSpec, cpu: Cpu | TrustDomain) -> None:
        self._spec, self._cpu = spec, cpu
        self._signer = _attestation_key(seed, spec.quoting_vm or spec.vm)
        self._named = self._certified = _attestation_key(seed, spec.vm)
        if not spec.key_bound:
            self._signer = self._named = _attestation_key(seed, "software")
        self._pcrs = _pcrs(spec)
        self._files = {layout.PCRS_FILE: _pcrs_file(self._pcrs)}
        if spec.ak_certificate:
            self._files |= microsoft.attachments(seed, self._certified)

    def report(self, report_data: bytes, now: datetime) -> Part:
        spec, cpu = self._spec, self._cpu
        user_data = report_data if spec.fresh_report else bytes(layout.USER_DATA_BYTES)
        claims_hash = _hash(_claims(spec, self._certified, user_data)).ljust(64, b"\0")
        hardware = cpu.report(claims_hash, now)
        files = {**hardware.attachments, **self._files}
        if isinstance(cpu, TrustDomain):
            files[layout.TD_QUOTE_FILE] = hardware.report
            kind, embedded = layout.REPORT_TYPE_TDX, cpu.local_report(claims_hash)
        else:
            kind, embedded = layout.REPORT_TYPE_SNP, hardware.report
        quote = self._quote(
            report_data[: layout.BINDING_BYTES] if spec.nonce is None else spec.nonce
        )
        signature = self._signer.sign(quote, padding.PKCS1v15(), hashes.SHA256())
        files |= {
            layout.HCL_REPORT_FILE: _hcl(kind, embedded, _claims(spec, self._named, user_data)),
            layout.TPM_SIGNATURE_FILE: signature[:-1] + bytes([signature[-1] ^ spec.bad_signature]),
        }
        return Part(f"azure-{hardware.kind}", quote, files)

    def _quote(self, nonce: bytes) -> bytes:
        spec = self._spec
        selected = [index for index in self._pcrs if index not in spec.unselected_pcrs]
        values = b"".join(self._pcrs[index] for index in selected)
        bitmap = sum(1 << index for index in selected).to_bytes(layout.PCR_COUNT // 8, "little")
        name = struct.pack(">H", _SHA256_BANK) + pki.derive(32, "AK", spec.quoting_vm or spec.vm)
        return b"".join(
            (
                layout.TPM_MAGIC + layout.TPM_TYPE_QUOTE,
                _sized(name),
                _sized(nonce),
                struct.pack(">QIIBQ", 60_000, 1, 0, 1, _VTPM_FIRMWARE),  # clock, resets, restarts
                struct.pack(">IHB", 1, _SHA256_BANK, len(bitmap)) + bitmap,
                _sized(_hash(values if spec.pcrs_match_digest else values[::-1])),
            )
        )


@lru_cache(maxsize=1024)
def _attestation_key(seed: bytes, vm: str) -> rsa.RSAPrivateKey:
    """RSA keys cannot be derived from a seed, so each process is a new boot of the vTPM."""
    return rsa.generate_private_key(65537, 8 * _KEY_BYTES)


def _claims(spec: AzureSpec, key: rsa.RSAPrivateKey, user_data: bytes) -> bytes:
    def jwk(name: str, use: str, modulus: bytes) -> dict[str, object]:
        text = base64.urlsafe_b64encode(modulus).rstrip(b"=").decode()
        return {"kid": name, "key_ops": [use], "kty": "RSA", "e": "AQAB", "n": text}

    modulus = key.public_key().public_numbers().n.to_bytes(_KEY_BYTES)
    endorsement = b"\xc0" + pki.derive(_KEY_BYTES - 2, "EK", spec.vm) + b"\1"  # never used
    claims = {
        "keys": [jwk(layout.AK_KEY_ID, "sign", modulus), jwk("HCLEkPub", "encrypt", endorsement)],
        "vm-configuration": {
            "console-enabled": True,
            "root-cert-thumbprint": "",
            "secure-boot": spec.secure_boot,
            "tpm-enabled": True,
            "tpm-persisted": False,
            "vmUniqueId": str(uuid.UUID(bytes=pki.derive(16, "VM", spec.vm), version=4)).upper(),
        },
        "user-data": user_data.hex().upper(),
    }
    return json.dumps(claims, separators=(",", ":")).encode()


def _hcl(kind: int, hardware_report: bytes, claims: bytes) -> bytes:
    used, size = layout.CLAIMS_OFFSET + len(claims), layout.RUNTIME_HEADER.size + len(claims)
    header = layout.HCL_HEADER.pack(layout.HCL_MAGIC, 2, used, layout.HCL_REQUEST_TYPE, b"")
    runtime = layout.RUNTIME_HEADER.pack(
        size, layout.RUNTIME_VERSION, kind, _SHA256_CLAIMS, len(claims)
    )
    report = (header + hardware_report).ljust(layout.RUNTIME_OFFSET, b"\0") + runtime + claims
    return report.ljust(layout.HCL_PADDED_BYTES, b"\0")


def _pcrs(spec: AzureSpec) -> dict[int, bytes]:
    pcrs = {n: (b"\xff" if n in _DYNAMIC_PCRS else b"\0") * 32 for n in range(layout.PCR_COUNT)}
    events = [
        *((index, b"simulated firmware") for index in range(8)),
        *((index, spec.image) for index in _IMAGE_PCRS),
        *((index, b"something else") for index in spec.altered_pcrs),
    ]
    for index, data in events:
        pcrs[index] = _hash(pcrs[index] + pki.derive(32, "event", index, data))
    return pcrs


def _pcrs_file(pcrs: dict[int, bytes]) -> bytes:
    return json.dumps({"sha256": {n: value.hex() for n, value in pcrs.items()}}, indent=1).encode()


def _sized(data: bytes) -> bytes:
    return struct.pack(">H", len(data)) + data


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
