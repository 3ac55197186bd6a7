"""A TDX guest, with the quoting enclave of its host."""

import hashlib
import struct
from collections.abc import Mapping
from datetime import datetime

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from keyvouch_attest.evidence import Part
from keyvouch_attest.sim import ccel, intel, pki, tcb_documents
from keyvouch_attest.sim.spec import TdxSpec
from keyvouch_attest.tdx import layout
from keyvouch_attest.tdx.layout import BODY_FIELDS, TYPE_AND_SIZE, Attribute

_AUTHENTICATION = bytes(range(32))  # what Intel's quoting library passes
_XFAM = 0x602E7
_QE_FLAGS, _QE_DEBUG = 0x15, 0x02  # initialised, 64-bit, with the provisioning key


class TrustDomain:
    def __init__(self, seed: bytes, spec: TdxSpec) -> None:
        self._seed, self._spec = pki.unknown_seed(seed) if spec.untrusted else seed, spec
        self._key = pki.derive_key(self._seed, "attestation key", spec.chip, curve=pki.P256)
        point = self._key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
        self._public_key = point[1:]
        self._pck = intel.pck_key(self._seed, spec)
        self._qe_report = _qe_report(spec, self._public_key)
        self._fields = _body_fields(spec)
        self._issued = intel.DOCUMENTS.issuer(self._issue)

    def report(self, report_data: bytes, now: datetime) -> Part:
        chain, attachments = self._issued(now)
        signed = self._signed_bytes(self._spec.report_data or report_data)
        signature = pki.sign_joined(self._key, signed, bad=self._spec.bad_signature)
        return Part("tdx", signed + self._signature_data(signature, chain), dict(attachments))

    def local_report(self, report_data: bytes) -> bytes:
        """The TDREPORT that a quote is made from. Only the CPU itself could check its MAC."""
        body = self._body(report_data, layout.BODY_TD15)
        guest_start, guest_end = BODY_FIELDS["td_attributes"].start, BODY_FIELDS["rtmr3"].stop
        running = body[BODY_FIELDS["tee_tcb_svn2"]]
        module = struct.pack("<Q120s111s", 0x301FF, body[:guest_start], running)
        guest = body[guest_start:guest_end].ljust(512, b"\0")
        digests = (hashlib.sha384(part).digest() for part in (module, guest))
        cpu_svn = self._qe_report[layout.QE_FIELDS["cpu_svn"]]
        head = struct.pack(
            "<B15x16s48s48s64s32x", layout.TEE_TYPE_TDX, cpu_svn, *digests, report_data
        )
        return head + pki.derive(32, "MAC", self._seed, head) + module + bytes(17) + guest

    def _issue(self, now: datetime) -> tuple[bytes, dict[str, bytes]]:
        files = intel.attachments(self._seed, self._spec, now)
        if self._spec.measures_boot:
            files[layout.CCEL_FILE] = ccel.log(self._spec)
        return intel.pck_chain(self._seed, self._spec, now) + b"\0", files

    def _body(self, report_data: bytes, kind: int) -> bytes:
        fields = self._fields | {"report_data": report_data}
        return _filled(layout.BODY_BYTES[kind], BODY_FIELDS, fields)

    def _signed_bytes(self, report_data: bytes) -> bytes:
        header = layout.HEADER.pack(
            self._spec.quote_version,
            layout.KEY_TYPE_P256,
            layout.TEE_TYPE_TDX,
            b"",
            layout.QE_VENDOR_INTEL,
            pki.derive(16, "QE id", self._spec.chip),
        )
        if self._spec.quote_version == 4:
            return header + self._body(report_data, layout.BODY_TD10)
        body = self._body(report_data, layout.BODY_TD15)
        return header + TYPE_AND_SIZE.pack(layout.BODY_TD15, len(body)) + body

    def _signature_data(self, signature: bytes, chain: bytes) -> bytes:
        tail = (
            _AUTHENTICATION + TYPE_AND_SIZE.pack(layout.CERTIFICATION_PCK_CHAIN, len(chain)) + chain
        )
        # As on real hosts, this signature differs in every quote.
        qe_signature = pki.sign_joined(
            self._pck, self._qe_report, bad=self._spec.qe == "bad signature", repeatable=False
        )
        fixed = layout.SIGNATURE_DATA.pack(
            layout.SIGNATURE_DATA.size - 4 + len(tail),
            signature,
            self._public_key,
            layout.CERTIFICATION_QE_REPORT,
            len(self._qe_report) + len(qe_signature) + 2 + len(tail),
            self._qe_report,
            qe_signature,
            len(_AUTHENTICATION),
        )
        return fixed + tail


def _body_fields(cpu: TdxSpec) -> dict[str, bytes]:
    attributes = {
        Attribute.DEBUG: cpu.debug,
        Attribute.PROFILING: cpu.profiling,
        Attribute.SEPT_VE_DISABLE: cpu.sept_ve_disabled,
        Attribute.MIGRATABLE: cpu.migration_agent,
    }
    launched = cpu.launch_module_status or cpu.module_status
    return ccel.rtmrs(cpu) | {
        "tee_tcb_svn": tcb_documents.module_svns(launched),
        "mr_seam": pki.derive(48, "TDX module", launched),
        "mr_signer_seam": pki.derive(48, "foreign signer") if cpu.foreign_module else b"",
        "td_attributes": struct.pack("<Q", sum(bit for bit, on in attributes.items() if on)),
        "xfam": struct.pack("<Q", _XFAM),
        "mr_td": cpu.measurement,
        "mr_config_id": cpu.host_data,
        "tee_tcb_svn2": tcb_documents.module_svns(cpu.module_status),
        "mr_servicetd": pki.derive(48, "service TD") if cpu.service_td else b"",
    }


def _qe_report(cpu: TdxSpec, attestation_key: bytes) -> bytes:
    vouched = attestation_key[::-1] if cpu.qe == "unbound" else attestation_key
    signer = tcb_documents.QE_SIGNER
    fields = {
        "cpu_svn": bytes.fromhex("0404191b04ff0006"),  # raw, and so unlike the certificate's
        "attributes": struct.pack("<QQ", _QE_FLAGS | (_QE_DEBUG if cpu.qe == "debug" else 0), 0xE7),
        "mr_enclave": pki.derive(32, "QE", cpu.qe_status),
        "mr_signer": signer[::-1] if cpu.qe == "foreign" else signer,
        "isv_prod_id": struct.pack("<H", tcb_documents.QE_PRODUCT),
        "isv_svn": struct.pack("<H", tcb_documents.qe_svn(cpu.qe_status)),
        "report_data": hashlib.sha256(vouched + _AUTHENTICATION).digest(),
    }
    return _filled(layout.QE_REPORT_BYTES, layout.QE_FIELDS, fields)


def _filled(size: int, places: Mapping[str, slice], values: Mapping[str, bytes]) -> bytes:
    """Values are padded with zeros, and those past `size` are left out."""
    data = bytearray(max(size, *(place.stop for place in places.values())))
    for name, value in values.items():
        data[places[name].start : places[name].start + len(value)] = value
    return bytes(data[:size])
