"""Where a broker keeps Intel's collateral.

TCB info and QE identity have a slot for each evaluation number. A verifier reads the slot of the
number in force, so what one job brings under another number changes nothing for the others.
"""


def root_crl(root: str) -> str:
    return f"tdx-root-crl/{root}"


def pck_crl(ca_id: str) -> str:
    return f"tdx-pck-crl/{ca_id}"


def signer(root: str) -> str:
    return f"tdx-signer/{root}"


def tcb_info(root: str, fmspc: str, evaluation: int) -> str:
    return f"tdx-tcb-info/{root}/{fmspc}/{evaluation}"


def qe_identity(root: str, evaluation: int) -> str:
    return f"tdx-qe-identity/{root}/{evaluation}"
