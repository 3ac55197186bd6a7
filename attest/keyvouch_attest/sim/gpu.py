"""A confidential GPU: its SPDM measurement report, and the collateral that goes with it."""

import secrets
import struct
from datetime import datetime
from functools import lru_cache

from keyvouch_attest.evidence import Part
from keyvouch_attest.sim import nvidia, pki, rim
from keyvouch_attest.sim.models import GPUS, HOPPER, GpuModel
from keyvouch_attest.sim.spec import GpuSpec, RimCondition


class Gpu:
    def __init__(self, seed: bytes, spec: GpuSpec) -> None:
        self._seed, self._spec, self._model = seed, spec, GPUS[spec.architecture]
        self._device_seed = nvidia.unknown_seed(seed) if spec.untrusted else seed
        # As on real devices, a new driver brings new firmware, and so a new key and certificate.
        fwid = pki.derive(48, "fwid", self._model.family, spec.driver_version)
        self._key = pki.derive_key(self._device_seed, "firmware", spec.chip, fwid)
        self._chain = nvidia.device_chain(
            self._device_seed, self._model, spec.chip, self._key, fwid
        )
        self._pem = pki.pem(*self._chain)
        self._record = _record(
            self._model, spec.driver_version, spec.vbios_version, spec.bad_measurement
        )
        self._opaque = _opaque(self._model, spec, fwid)
        self._issued: tuple[pki.Window, dict[str, bytes]] | None = None

    def report(self, nonce: bytes, now: datetime) -> Part:
        request = b"\x11\xe0\x01\xff" + (self._spec.nonce or nonce) + b"\0"
        response = b"\x11\x60\0\0" + self._record + secrets.token_bytes(32) + self._opaque
        r, s = pki.sign_raw(self._key, request + response, bad=self._spec.bad_signature)
        period, issued = nvidia.ANSWERS.at(now), self._issued
        if issued is None or issued[0] != period:
            issued = self._issued = period, self._attachments(now)
        return Part("nvidia", request + response + r.to_bytes(48) + s.to_bytes(48), dict(issued[1]))

    def _attachments(self, now: datetime) -> dict[str, bytes]:
        spec, seed, window = self._spec, self._device_seed, nvidia.ANSWERS.at(now)
        _, rom, provisioner, identity, _ = self._chain
        files = {
            "chain.pem": self._pem,
            "ocsp/device-provisioner.der": nvidia.shared_answer(seed, provisioner, window),
            "ocsp/device-identity.der": nvidia.shared_answer(seed, identity, window),
        }
        if spec.ocsp != "missing":
            files["ocsp/device-brom.der"] = nvidia.answer(seed, rom, window, spec.ocsp)
        driver_version = spec.driver_rim_version or spec.driver_version
        files |= self._rim("driver", driver_version, spec.driver_rim, now)
        return files | self._rim("vbios", spec.vbios_version, "good", now)

    def _rim(
        self, kind: str, version: str, condition: RimCondition, now: datetime
    ) -> dict[str, bytes]:
        if condition == "missing":
            return {}
        seed = nvidia.unknown_seed(self._seed) if condition == "untrusted" else self._seed
        document, (signer, issuing, family, _) = rim.publish(
            seed, self._model, kind, version, nvidia.RIM_SIGNERS.at(now), condition
        )
        window = nvidia.ANSWERS.at(now)
        return {
            f"{kind}-rim.xml": document,
            f"ocsp/{kind}-rim-signer.der": nvidia.shared_answer(
                seed, signer, window, "revoked" if condition == "revoked" else "good"
            ),
            "ocsp/rim-l3.der": nvidia.shared_answer(seed, issuing, window),
            "ocsp/rim-l2.der": nvidia.shared_answer(seed, family, window),
        }


@lru_cache(maxsize=64)
def _record(model: GpuModel, driver_version: str, vbios_version: str, bad: bool) -> bytes:
    allowed = rim.references(model, "driver", driver_version)
    allowed = allowed | rim.references(model, "vbios", vbios_version)
    # The last alternative, which a check of only the first would refuse.
    values = [allowed.get(index, [rim.BLANK])[-1] for index in range(rim.MEASUREMENTS)]
    if bad:
        values[model.driver_indexes[1]] = pki.derive(48, "unlisted measurement")
    blocks = b"".join(
        struct.pack("<BBHBH", index + 1, 1, 3 + len(value), 1, len(value)) + value
        for index, value in enumerate(values)
    )
    return bytes([len(values)]) + len(blocks).to_bytes(3, "little") + blocks


def _opaque(model: GpuModel, gpu: GpuSpec, fwid: bytes) -> bytes:
    project, project_sku, chip_sku = (text.encode() for text in model.board)
    vbios, is_hopper = bytes.fromhex(gpu.vbios_version.replace(".", "")), model is HOPPER
    fields = {
        6: vbios[3::-1] + vbios[4:] + bytes(3),  # VBIOS version
        14: struct.pack("<I", 0x3B1 if is_hopper else 0x66F),  # board id
        15: chip_sku.ljust(9, b"\0"),
        16: b"0".ljust(5, b"\0"),  # chip SKU modifier
        17: project + b"\0",
        18: project_sku + b"\0",
        19: bytes(2),  # project SKU modifier
        3: gpu.driver_version.encode() + b"\0",
        4: struct.pack("<Q", 0x180 if is_hopper else 0x1A0),  # GPU info
        12: struct.pack("<I", 1) * rim.MEASUREMENTS,  # measurement counters
        13: struct.pack("<I", 0x1C000 if is_hopper else 0x40000),  # protected region
        11: b"\x55" if is_hopper else b"\xaa",  # NVDEC0 off or on
    }
    if gpu.fwid != "missing":
        fields[20] = fwid if gpu.fwid == "good" else fwid[::-1]
    if is_hopper:
        fields[21] = b"\x55"  # Protected PCIe off
    else:
        fields |= {33: b"\7\7", 35: model.family.encode() + b"\0"}
    fields[34] = struct.pack("<H", 1)  # the version of these fields
    fields[36] = struct.pack("<H", gpu.has_peers and not is_hopper)  # 0 is SPT, 1 is MPT
    data = b"".join(struct.pack("<HH", key, len(value)) + value for key, value in fields.items())
    return struct.pack("<H", len(data)) + data
