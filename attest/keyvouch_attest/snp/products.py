"""AMD's product lines. Each has its own root."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Product:
    name: str
    root: str  # hex SHA-256 of the ARK's SubjectPublicKeyInfo
    family: int
    models: tuple[range, ...]
    tcb_layout: dict[str, int]  # each component's byte in a TCB version
    hardware_id_bytes: int = 64  # the start of the chip id, by which AMD knows a chip

    def includes(self, family: int, model: int) -> bool:
        return family == self.family and any(model in models for models in self.models)


_ZEN3_TCB = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_ZEN5_TCB = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}

PRODUCTS = (
    Product(
        "Milan",
        "9f056bee44377e29308cb5ffa895bdfb62d18881fa6bed8d6f075b0204089cb9",
        family=0x19,
        models=(range(0x10),),
        tcb_layout=_ZEN3_TCB,
    ),
    Product(
        "Genoa",
        "429a69c9422aa258ee4d8db5fcda9c6470ef15f8cd5a9cebd6cbc7d90b863831",
        family=0x19,
        models=(range(0x10, 0x20), range(0xA0, 0xB0)),  # with Bergamo and Siena
        tcb_layout=_ZEN3_TCB,
    ),
    Product(
        "Turin",
        "4f125410563a2ab9a50356f9243f6fe0b6f73de98603f53f90339c70e9d7ad08",
        family=0x1A,
        models=(range(0x12),),
        tcb_layout=_ZEN5_TCB,
        hardware_id_bytes=8,
    ),
)
