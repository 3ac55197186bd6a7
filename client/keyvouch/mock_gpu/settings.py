"""What a sandbox keeps about its mock GPUs, beside their simulated hardware."""

from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import Field

from keyvouch_attest import files, limits
from keyvouch_attest.documents import Document, read_text


class GpuSettings(Document):
    version: Literal[1] = 1
    memory: Annotated[int, Field(strict=True, gt=0, lt=1 << 63)] = 8 * 1024 * limits.MIB

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        return cls.parse(read_text(path, limits.SETTINGS_BYTES, "GPU settings"), str(path))

    def save(self, path: Path) -> None:
        files.write_atomically(path, tomli_w.dumps(self.model_dump()).encode())
