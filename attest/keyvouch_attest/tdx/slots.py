"""Where a broker keeps Intel's collateral.

TCB info and QE identity have a slot for each evaluation number. A verifier reads the slot of the
number in force, so what one job brings under another number changes nothing for the others.
While none is in force it reads the standard slot, which only fetching and importing fill.
"""

QE_IDENTITIES = "tdx-qe-identity/"


def root_crl(root: str) -> str:
    return f"tdx-root-crl/{root}"


def pck_crl(ca_id: str) -> str:
    return f"tdx-pck-crl/{ca_id}"


def signer(root: str) -> str:
    return f"tdx-signer/{root}"


def tcb_info(root: str, fmspc: str, evaluation: int | None) -> str:
    return f"tdx-tcb-info/{root}/{fmspc}/{_name(evaluation)}"


def qe_identity(root: str, evaluation: int | None) -> str:
    return f"{QE_IDENTITIES}{root}/{_name(evaluation)}"


def _name(evaluation: int | None) -> str:
    return "standard" if evaluation is None else str(evaluation)
