"""A run's private folder in memory."""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from keyvouch import memory, settings
from keyvouch.run.windows import STORAGE_PREFIX, remove

_TEMPORARY = ("TMPDIR", "TMP", "TEMP")
_CACHES = {
    "XDG_CACHE_HOME": "",
    "HF_HOME": "huggingface",
    "HF_HUB_CACHE": "huggingface/hub",
    "HF_ASSETS_CACHE": "huggingface/assets",
    "HF_DATASETS_CACHE": "huggingface/datasets",
    "HF_MODULES_CACHE": "huggingface/modules",
    "HF_XET_CACHE": "huggingface/xet",
    "TORCH_HOME": "torch",
    "TORCH_EXTENSIONS_DIR": "torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": "torchinductor",
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
}


class Storage:
    """Locked for as long as the run or its guardian lives."""

    def __init__(self, base: Path) -> None:
        memory.check_swap()
        memory.check_storage(base)
        _sweep(base)
        self.base = base.resolve()
        self.path = Path(tempfile.mkdtemp(prefix=STORAGE_PREFIX, dir=self.base))
        self.lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        self.socket = self.path / "keys.socket"
        for name in ("tmp", "cache"):
            (self.path / name).mkdir(0o700)

    @property
    def environment(self) -> dict[str, str]:
        return {
            settings.RUN: str(self.socket),
            **dict.fromkeys(_TEMPORARY, str(self.path / "tmp")),
            **{name: str(self.path / "cache" / folder) for name, folder in _CACHES.items()},
        }

    def keep(self, folder: Path) -> Path:
        """Move a folder to where the end of the run, and later runs, will leave it alone."""
        kept = Path(tempfile.mkdtemp(prefix="keyvouch-kept-", dir=self.base))
        folder.chmod(0o700)
        return folder.rename(kept)

    def close(self) -> None:
        remove(self.path)
        os.close(self.lock)


def _sweep(base: Path) -> None:
    """Remove what is left of this user's runs that were killed together with their guardians."""
    for folder in base.glob(f"{STORAGE_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                # An empty one may be new, and about to be locked.
                if os.fstat(descriptor).st_uid == os.geteuid() and any(folder.iterdir()):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(folder)
            finally:
                os.close(descriptor)
