"""AMD's key distribution service: what it is asked, and how its answers are checked."""

from collections.abc import Sequence

from keyvouch_attest.evidence import Collateral, NotGenuine
from keyvouch_attest.layouts import KIB
from keyvouch_attest.pki.certificates import Validity
from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.pki.refusals import refusal
from keyvouch_attest.snp import supply
from keyvouch_attest.snp.chain import ROLE, verify_authorities, verify_leaf
from keyvouch_attest.snp.products import PRODUCTS
from keyvouch_attest.snp.verify import check_revocation
from keyvouch_attest.wants import Question, Source, Want

_PRODUCTS = {product.name: product for product in PRODUCTS}
_LINE = f"v1/({'|'.join(_PRODUCTS)})"


def _check_chain(want: Want, body: bytes, inquiry: Inquiry) -> list[Collateral]:
    authorities = verify_authorities([body], inquiry)
    for intermediate in authorities.intermediates:
        crl = supply.crl_want(authorities.product, intermediate, inquiry)
        if crl.name.removesuffix("crl") != want.name.removesuffix("cert_chain"):
            raise refusal(ROLE.rule, "the chain is for other keys", intermediate.name)
        ROLE.check_dates(Validity.common((intermediate, authorities.root)), inquiry)
        inquiry.need(crl, lacking=False)
    return [supply.keep_chain(want.name, authorities, body)]


def _check_vcek(want: Want, body: bytes, inquiry: Inquiry) -> list[Collateral]:
    chain = supply.chain_want(_PRODUCTS[want.name.split("/")[2]], "vcek", inquiry)
    failure = refusal(ROLE.rule, "AMD's chain, which checks a VCEK, is not stored yet")
    for authorities, _ in supply.stored_chains(chain, inquiry):
        try:
            leaf = verify_leaf(body, authorities)
        except NotGenuine as error:
            failure = error
        else:
            ROLE.check_dates(leaf.validity, inquiry)
            return [supply.keep_leaf(authorities, leaf, body)]
    inquiry.need(chain, lacking=True)  # AMD may have replaced the intermediate
    raise failure


def _check_crl(want: Want, body: bytes, inquiry: Inquiry) -> Sequence[Collateral]:
    return check_revocation(verify_authorities(want.issuers, inquiry), [body], inquiry)[1]


def _get(want: Want) -> Question:
    return Question(want.name)


SOURCES = (
    Source(
        kind=supply.CHAIN,
        service="amd",
        title="AMD's chain",
        names=f"v[cl]ek/{_LINE}/cert_chain",
        limit=32 * KIB,
        ask=_get,
        check=_check_chain,
        files=lambda want, body: {"chain.pem": body},
        is_chain=True,
        cures=ROLE.rule,
    ),
    Source(
        kind=supply.VCEK,
        service="amd",
        title="the VCEK",
        names=rf"vcek/{_LINE}/[0-9a-f]{{16,128}}\?([a-z]{{2,5}}SPL=[0-9]{{1,3}}&?){{4,5}}",
        limit=16 * KIB,
        ask=_get,
        check=_check_vcek,
        files=lambda want, body: {"vcek.der": body},
    ),
    Source(
        kind=supply.CRL,
        service="amd",
        title="AMD's CRL",
        names=f"v[cl]ek/{_LINE}/crl",
        limit=256 * KIB,
        ask=_get,
        check=_check_crl,
        files=lambda want, body: {"crl.der": body},
    ),
)
