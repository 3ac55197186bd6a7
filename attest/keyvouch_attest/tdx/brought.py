"""Intel's collateral as a part brings it: in five files, or in one bundle."""

from collections.abc import Mapping

from keyvouch_attest.pki import strict_json
from keyvouch_attest.pki.refusals import parsing
from keyvouch_attest.tdx import layout
from keyvouch_attest.tdx.documents import QeIdentity, TcbInfo

Brought = Mapping[str, list[bytes]]  # bodies, by the file that each would have alone


def gather(attachments: Mapping[str, bytes]) -> Brought:
    brought = {name: [body] for name, body in attachments.items()}
    if layout.BUNDLE_FILE in attachments:
        with parsing("tdx.collateral_format", layout.BUNDLE_FILE):
            for name, body in _unpack(strict_json.loads(attachments[layout.BUNDLE_FILE])):
                if body not in brought.setdefault(name, []):
                    brought[name].append(body)
    return brought


def _unpack(bundle: Mapping[str, str]) -> list[tuple[str, bytes]]:
    def response(member: str, name: str) -> bytes:
        signature = bytes.fromhex(bundle[f"{name}_signature"]).hex()
        return f'{{"{member}":{bundle[name]},"signature":"{signature}"}}'.encode()

    return [
        (layout.ROOT_CRL_FILE, bytes.fromhex(bundle["root_ca_crl"])),
        (layout.PCK_CRL_FILE, bytes.fromhex(bundle["pck_crl"])),
        (layout.SIGNER_FILE, bundle["tcb_info_issuer_chain"].encode()),
        (layout.SIGNER_FILE, bundle["qe_identity_issuer_chain"].encode()),
        (layout.TCB_INFO_FILE, response(TcbInfo.member, "tcb_info")),
        (layout.QE_IDENTITY_FILE, response(QeIdentity.member, "qe_identity")),
    ]
