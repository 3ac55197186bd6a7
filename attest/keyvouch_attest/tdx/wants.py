"""The four items that a TDX platform needs from Intel."""

from collections.abc import Collection, Iterator

from keyvouch_attest.pki.inquiry import Inquiry
from keyvouch_attest.tdx import layout, slots
from keyvouch_attest.tdx.chain import Pck
from keyvouch_attest.wants import Want

ROOT_CRL, PCK_CRL = "tdx-root-crl", "tdx-pck-crl"
TCB_INFO, QE_IDENTITY = "tdx-tcb-info", "tdx-qe-identity"
NUMBER = "tcbEvaluationDataNumber"


def note_wants(pck: Pck, number: int | None, unchecked: Collection[str], inquiry: Inquiry) -> None:
    """`number` is the evaluation number in force, and `unchecked` holds rule ids."""
    simulated = inquiry.simulator_roots & {pck.root.root}
    for kind, name, places in _items(pck, number):
        rule = f"{kind.replace('-', '.', 1).replace('-', '_')}_missing"
        inquiry.need(Want(kind, name, places, pck.ca.lineage, simulated), lacking=rule in unchecked)


def _items(pck: Pck, number: int | None) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    root, signer = pck.root.root, slots.signer(pck.root.root)
    tcb, identity = f"tcb?fmspc={pck.fmspc}", "qe/identity"
    if number is not None:
        tcb, identity = f"{tcb}&{NUMBER}={number}", f"{identity}?{NUMBER}={number}"
    yield ROOT_CRL, "root", (slots.root_crl(root),)
    yield PCK_CRL, layout.PCK_CA_NAMES[pck.ca.name], (slots.pck_crl(pck.ca.id),)
    yield TCB_INFO, tcb, (signer, slots.tcb_info(root, pck.fmspc, number))
    yield QE_IDENTITY, identity, (signer, slots.qe_identity(root, number))
