"""A confidential GPU or an NVSwitch: its SPDM measurement report, and its collateral."""

import secrets
import struct
from datetime import datetime
from functools import lru_cache
from itertools import cycle, islice

from keyvouch_attest.evidence import Part
from keyvouch_attest.sim import nvidia, pki, rim
from keyvouch_attest.sim.models import DEVICES, HOPPER, SWITCH, GpuModel
from keyvouch_attest.sim.spec import GpuSpec, RimCondition

# Opaque fields. The verifier's list of them would bring its XML libraries into every job.
_DRIVER_VERSION, _VBIOS_VERSION, _NVDEC0_STATUS, _FWID, _PROTECTED_PCIE = 3, 6, 11, 20, 21
_CHIP_SKU, _PROJECT, _PROJECT_SKU, _CHIP_NAME, _FEATURE_FLAG = 15, 17, 18, 35, 36
_SWITCH_PDIS, _GPU_PDIS = 22, 26
_MODES = ("spt", "mpt", "ppcie")  # in the order of their numbers
_LINKS, _PORTS = 18, 64  # of a GPU and of a switch


class Gpu:
    def __init__(self, seed: bytes, spec: GpuSpec) -> None:
        self._seed, self._spec, self._model = seed, spec, DEVICES[spec.architecture]
        self._device_seed = pki.unknown_seed(seed) if spec.untrusted else seed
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
        self._opaque = _opaque(
            _switch_fields(spec) if self._model is SWITCH else _gpu_fields(self._model, spec, fwid)
        )
        self._issued = nvidia.ANSWERS.issuer(self._attachments)

    def report(self, nonce: bytes, now: datetime) -> Part:
        request = b"\x11\xe0\x01\xff" + (self._spec.nonce or nonce) + b"\0"
        signed = request + b"\x11\x60\0\0" + self._record + secrets.token_bytes(32) + self._opaque
        signature = pki.sign_joined(self._key, signed, bad=self._spec.bad_signature)
        return Part("nvidia", signed + signature, dict(self._issued(now)))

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
        if driver_version := spec.driver_rim_version or spec.driver_version:
            files |= self._rim("driver", driver_version, spec.driver_rim, now)
        return files | self._rim("vbios", spec.vbios_version, spec.vbios_rim, now)

    def _rim(
        self, kind: str, version: str, condition: RimCondition, now: datetime
    ) -> dict[str, bytes]:
        if condition == "missing":
            return {}
        seed = pki.unknown_seed(self._seed) if condition == "untrusted" else self._seed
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
    values = [allowed.get(index, [rim.BLANK])[-1] for index in range(model.measurements)]
    if bad:
        values[(model.driver_indexes or model.vbios_indexes)[1]] = pki.derive(
            48, "unlisted measurement"
        )
    blocks = b"".join(
        struct.pack("<BBHBH", index + 1, 1, 3 + len(value), 1, len(value)) + value
        for index, value in enumerate(values)
    )
    return bytes([len(values)]) + len(blocks).to_bytes(3, "little") + blocks


def _gpu_fields(model: GpuModel, gpu: GpuSpec, fwid: bytes) -> dict[int, bytes]:
    project, project_sku, chip_sku = (text.encode() for text in model.board)
    vbios, is_hopper = bytes.fromhex(gpu.vbios_version.replace(".", "")), model is HOPPER
    fields: dict[int, bytes] = {
        _VBIOS_VERSION: vbios[3::-1] + vbios[4:] + bytes(3),
        14: struct.pack("<I", 0x3B1 if is_hopper else 0x66F),  # board id
        _CHIP_SKU: chip_sku.ljust(9, b"\0"),
        16: b"0".ljust(5, b"\0"),  # chip SKU modifier
        _PROJECT: project + b"\0",
        _PROJECT_SKU: project_sku + b"\0",
        19: bytes(2),  # project SKU modifier
        _DRIVER_VERSION: gpu.driver_version.encode() + b"\0",
        4: struct.pack("<Q", 0x180 if is_hopper else 0x1A0),  # GPU info
        12: struct.pack("<I", 1) * model.measurements,  # measurement counters
        13: struct.pack("<I", 0x1C000 if is_hopper else 0x40000),  # protected region
        _NVDEC0_STATUS: b"\x55" if is_hopper else b"\xaa",  # off or on
    }
    if gpu.fwid != "missing":
        fields[_FWID] = fwid if gpu.fwid == "good" else fwid[::-1]
    if is_hopper:
        fields[_PROTECTED_PCIE] = b"\xaa" if gpu.mode == "ppcie" else b"\x55"
    else:
        fields |= {33: b"\7\7", _CHIP_NAME: model.family.encode() + b"\0"}
    if gpu.mode == "ppcie":
        links = islice(cycle(gpu.peers), _LINKS)
        fields[_SWITCH_PDIS] = b"".join(nvidia.pdi(chip)[::-1] for chip in links)
    fields[34] = struct.pack("<H", 1)  # the version of these fields
    fields[_FEATURE_FLAG] = struct.pack("<H", _MODES.index(gpu.mode))
    return fields


def _switch_fields(switch: GpuSpec) -> dict[int, bytes]:
    ports = bytes(sorted([*range(len(switch.peers))] * 4)).ljust(_PORTS, b"\xff")
    return {
        _VBIOS_VERSION: switch.vbios_version.encode(),
        _SWITCH_PDIS: nvidia.pdi(switch.chip),
        12: struct.pack("<I", 1) * 27,  # measurement counters
        _GPU_PDIS: b"".join(map(nvidia.pdi, switch.peers)) + ports,
        23: b"\xec\0",  # disabled ports
        24: struct.pack("<H", switch.position),
        25: struct.pack("<H", 1),  # locked
    }


def _opaque(fields: dict[int, bytes]) -> bytes:
    data = b"".join(struct.pack("<HH", key, len(value)) + value for key, value in fields.items())
    return struct.pack("<H", len(data)) + data
