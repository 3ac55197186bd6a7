"""Reference integrity manifests, and the measurements that they describe."""

import base64
import hashlib
import re
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric import ec

from keyvouch_attest.sim import nvidia, pki
from keyvouch_attest.sim.models import SWITCH, GpuModel
from keyvouch_attest.sim.spec import RimCondition

BLANK = bytes(48)

_SWID = "http://standards.iso.org/iso/19770/-2/2015/schema.xsd"
_HASHES = "http://www.w3.org/2001/04/xmlenc#sha384"
_TCG = "https://trustedcomputinggroup.org/resource/tcg-reference-integrity-manifest-rim-information-model/"
_DSIG = "http://www.w3.org/2000/09/xmldsig#"
_MORE = "http://www.w3.org/2001/04/xmldsig-more#"
_C14N = "http://www.w3.org/2006/12/xml-c14n11"
_NAMESPACES = {"xmlns": _SWID, "xmlns:ns0": _SWID, "xmlns:ns2": _HASHES}
_RESOURCES = 64
_ALTERNATIVES = {6: 2, 12: 4, 23: 2, 24: 2, 32: 2, 34: 2, 35: 4, 36: 2}
_SWITCH_ALTERNATIVES = dict.fromkeys(range(9, 26), 4)


@lru_cache(maxsize=64)
def references(model: GpuModel, kind: str, version: str) -> dict[int, list[bytes]]:
    """The values allowed at each index that a "driver" or "vbios" RIM speaks of."""
    alternatives = _SWITCH_ALTERNATIVES if model is SWITCH else _ALTERNATIVES
    return {
        index: [
            pki.derive(len(BLANK), "measurement", model.family, kind, version, index, alternative)
            for alternative in range(alternatives.get(index, 1))
        ]
        for index in (model.driver_indexes if kind == "driver" else model.vbios_indexes)
    }


@lru_cache(maxsize=64)
def publish(
    seed: bytes,
    model: GpuModel,
    kind: str,
    version: str,
    window: pki.Window,
    condition: RimCondition,
) -> tuple[bytes, nvidia.Chain]:
    """A signed RIM and its chain. A revoked signer signs nothing else."""
    key, chain = nvidia.rim_signer(
        seed,
        model,
        "revoked" if condition == "revoked" else kind,
        window.lapsed() if condition == "expired" else window,
    )
    document = _sign(_document(model, kind, version), key, chain)
    if condition == "forged":
        reference = next(iter(references(model, kind, version).values()))[0]
        document = document.replace(reference.hex(), reference[::-1].hex())
    # Like NVIDIA's, the file is not in canonical form: its empty elements are shortened.
    return re.sub(r"(<([\w:]+) [^<>]*)></\2>", r"\1/>", document).encode(), chain


def _element(tag: str, attributes: dict[str, object], *children: str) -> str:
    """An element in canonical XML, which spares a job the import of an XML library.

    Namespaces come first, then plain attributes, then prefixed ones. No value needs escaping.
    """
    names = sorted(attributes, key=lambda name: (not name.startswith("xmlns"), ":" in name, name))
    pairs = "".join([f' {name}="{attributes[name]}"' for name in names])
    return f"<{tag}{pairs}>{''.join(children)}</{tag}>"


def _indented(depth: int, elements: list[str]) -> str:
    return (
        "".join(f"\n{'    ' * depth}{element}" for element in elements)
        + "\n"
        + "    " * (depth - 1)
    )


def _resource(index: int, values: list[bytes] | None) -> str:
    hashes = {f"ns2:Hash{number}": value.hex() for number, value in enumerate(values or [BLANK])}
    attributes = {
        "type": "Measurement",
        "index": index,
        "active": values is not None,
        "alternatives": len(hashes),
        "name": f"HashedMeasurement_{index}" if values else f"Measurement_{index}",
        "size": len(BLANK),
    }
    return _element("ns0:Resource", attributes | hashes)


def _document(model: GpuModel, kind: str, version: str) -> str:
    allowed = references(model, kind, version)
    resources = [_resource(index, allowed.get(index)) for index in range(_RESOURCES)]
    meta: dict[str, object] = {
        "xmlns:ns1": _TCG,
        "colloquialVersion": version,
        "edition": "SWITCH" if model is SWITCH else "GPU",
        "product": model.product,
        "revision": "r1",
        "PayloadType": "direct",
        "ns1:BindingSpec": "RIMIM",
        "ns1:BindingSpecVersion": "1.01",
        "ns1:PlatformManufacturerId": 5703,
        "ns1:PlatformManufacturerStr": nvidia.ORGANISATION,
        "ns1:PlatformModel": model.product,
        "ns1:FirmwareManufacturer": nvidia.ORGANISATION,
        "ns1:FirmwareManufacturerId": 5703,
    }
    identity: dict[str, object] = {
        **_NAMESPACES,
        "corpus": "false",
        "name": model.product,
        "patch": "false",
        "supplemental": "false",
        "tagId": pki.derive(48, "tag", model.family, kind, version).hex(),
        "version": "1.0",
        "tagVersion": 0,
    }
    children = [
        _element("ns0:Entity", {"name": nvidia.ORGANISATION, "role": "softwareCreator tagCreator"}),
        _element("ns0:Meta", meta),
        _element("ns0:Payload", {"xmlns:SHA384": _HASHES}, _indented(2, resources)),
    ]
    return _element("SoftwareIdentity", identity, _indented(1, children))


def _sign(document: str, key: ec.EllipticCurvePrivateKey, chain: nvidia.Chain) -> str:
    def ds(tag: str, *children: str, **attributes: object) -> str:
        return _element(f"ds:{tag}", attributes, *children)

    digest = hashlib.sha384(document.encode()).digest()
    transforms = (
        ds("Transform", Algorithm=name) for name in (f"{_DSIG}enveloped-signature", _C14N)
    )
    information = (
        ds("CanonicalizationMethod", Algorithm=_C14N),
        ds("SignatureMethod", Algorithm=f"{_MORE}ecdsa-sha384"),
        ds(
            "Reference",
            ds("Transforms", *transforms),
            ds("DigestMethod", Algorithm=f"{_MORE}sha384"),
            ds("DigestValue", base64.b64encode(digest).decode()),
            URI="",
        ),
    )
    # What is signed spells out the namespaces that the element inherits.
    namespace = {"xmlns:ds": _DSIG}
    signed = ds("SignedInfo", *information, **_NAMESPACES, **namespace).encode()
    certificates = (ds("X509Certificate", pki.base64_lines(link)) for link in chain)
    signature = ds(
        "Signature",
        ds("SignedInfo", *information),
        ds("SignatureValue", base64.b64encode(pki.sign_joined(key, signed)).decode()),
        ds("KeyInfo", ds("X509Data", *certificates)),
        **namespace,
    )
    return document.replace("</SoftwareIdentity>", f"{signature}</SoftwareIdentity>")
