"""AMD's certificates: the root (ARK), its intermediates (ASK, ASVK) and their leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cryptography.hazmat import asn1

from keyvouch_attest.evidence import CERTIFICATE_MISSING, NotGenuine
from keyvouch_attest.framing import digest, sha256
from keyvouch_attest.pki.cache import FLEET, SHARED, Cache
from keyvouch_attest.pki.certificates import Certificate, Role, Validity, is_self_issued
from keyvouch_attest.pki.der import sequence_of, split
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import clipped, parsing, refusal
from keyvouch_attest.snp.products import PRODUCTS, Product

ROLE = Role("snp.", "AMD's certificate chain", pinned={product.root for product in PRODUCTS})

AMD_ARC = "1.3.6.1.4.1.3704.1"
_PRODUCT, _HARDWARE_ID, _CSP_ID = f"{AMD_ARC}.2", f"{AMD_ARC}.4", f"{AMD_ARC}.5"
TCB_ARCS = {"bootloader": 1, "tee": 2, "snp": 3, "microcode": 8, "fmc": 9}
_CHIP_ID_BYTES = 64
_MOST_AUTHORITIES = 4


@dataclass(frozen=True, slots=True)
class Authorities:
    product: Product
    root: Certificate
    intermediates: tuple[Certificate, ...]
    content: bytes  # digest of what was signed in all of them


@dataclass(frozen=True, slots=True)
class Leaf:
    """What AMD certifies of one signing key."""

    kind: str  # "vcek" or "vlek"
    key: bytes
    validity: Validity  # of its whole chain
    tcb: dict[str, int]
    chip_id: bytes | None
    csp_id: str | None


_authorities: Cache[Authorities] = Cache(SHARED)
_leaves: Cache[Leaf] = Cache(FLEET)


def verify_authorities(files: Sequence[bytes], inquiry: Inquiry) -> Authorities:
    """They may come in any order, and twice: from the host and from a file."""
    key = b"".join(map(sha256, files))
    if known := _authorities.get(key):
        ROLE.check_root(known.root.root, inquiry)
        return known
    with parsing(ROLE.rule, ROLE.what):
        ders = dict.fromkeys(der for file in files for der in split(file))
        root_ders = [der for der in ders if is_self_issued(der)]
    if len(ders) > _MOST_AUTHORITIES:
        raise refusal(ROLE.rule, f"{ROLE.what} has too many certificates", len(ders))
    roots = [ROLE.root(der, inquiry) for der in root_ders]
    if not roots or len(roots) == len(ders):
        lacking = "its intermediate (ASK or ASVK)" if roots else "its root (ARK)"
        raise refusal(CERTIFICATE_MISSING, f"{ROLE.what} lacks {lacking}")
    root = roots[0]
    if any(other.id != root.id for other in roots):
        raise refusal(ROLE.rule, f"{ROLE.what} has more than one root")
    product = next((each for each in PRODUCTS if root.name == f"ARK-{each.name}"), None)
    if product is None:
        raise refusal("snp.product", "the root is of an unknown product", root.name)
    intermediates = tuple(ROLE.shared(der, root) for der in ders if der not in root_ders)
    content = digest("snp-authorities", root.content, *sorted({ca.content for ca in intermediates}))
    return _authorities.put(key, content, Authorities(product, root, intermediates, content))


def verify_leaf(file: bytes, authorities: Authorities) -> Leaf:
    key = authorities.content + sha256(file)
    if known := _leaves.get(key):
        return known
    with parsing(ROLE.rule, "the VCEK or VLEK"):
        (der,) = split(file)
    errors = []
    for issuer in authorities.intermediates:
        try:
            certificate = ROLE.issued(der, issuer)
        except NotGenuine as error:
            errors.append(error)
            continue
        chain = (certificate, issuer, authorities.root)
        ROLE.check_signer(chain)
        with parsing(ROLE.rule, f"an extension of {certificate.name}"):
            return _leaves.put(key, certificate.content, _describe(chain, authorities.product))
    raise errors[0]


def _describe(chain: Sequence[Certificate], product: Product) -> Leaf:
    leaf, issuer = chain[:2]
    kinds = {
        ("SEV-VCEK", f"SEV-{product.name}"): "vcek",
        ("SEV-VLEK", f"SEV-VLEK-{product.name}"): "vlek",
    }
    kind = kinds.get((leaf.name, issuer.name))
    if kind is None:
        raise refusal(ROLE.rule, f"{issuer.name} is not meant to certify {leaf.name}")
    extensions = leaf.vendor_extensions
    named = _text(extensions[_PRODUCT])
    if named.partition("-")[0] != product.name:  # what follows is a stepping, and unreliable
        raise refusal("snp.product", f"the {kind.upper()} is not for {product.name}", named)
    return Leaf(
        kind=kind,
        key=leaf.key,
        validity=Validity.common(chain),
        tcb=_tcb(extensions, product),
        chip_id=_chip_id(extensions[_HARDWARE_ID]) if kind == "vcek" else None,
        csp_id=_text(extensions[_CSP_ID]) if kind == "vlek" else None,
    )


@asn1.sequence
class _Levels:
    levels: list[int]


def _tcb(extensions: Mapping[str, bytes], product: Product) -> dict[str, int]:
    joined = b"".join([extensions[f"{AMD_ARC}.3.{TCB_ARCS[name]}"] for name in product.tcb_layout])
    levels = asn1.decode_der(_Levels, sequence_of(sequence_of(joined))).levels
    return dict(zip(product.tcb_layout, levels, strict=True))


def _text(extension: bytes) -> str:
    return clipped(asn1.decode_der(asn1.IA5String, extension).as_str(), limit=256)


def _chip_id(extension: bytes) -> bytes:
    """Bare bytes, 8 of them on Turin. Only the length tells whether they are wrapped in DER."""
    bare = extension if len(extension) in (8, _CHIP_ID_BYTES) else asn1.decode_der(bytes, extension)
    return bare.ljust(_CHIP_ID_BYTES, b"\0")
