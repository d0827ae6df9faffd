"""`.npz` files that are written whole or not at all, and checked as they are read."""

import os
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np


def write(path: Path, contents: Mapping[str, Any], suffix: str = ".partial") -> None:
    """By way of a neighbouring file with that `suffix`, so a crash leaves what was at `path`.

    A symbolic link is written through, and a file that was there passes on its permissions.
    """
    path = Path(os.path.realpath(path))
    partial = path.with_name(path.name + suffix)
    mode = 0o600 if path.exists() else 0o666  # so that no one else can open it meanwhile
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if path.exists():
                with suppress(AttributeError, PermissionError):  # Windows; or not this user's group
                    os.chown(partial, -1, path.stat().st_gid)
                shutil.copymode(path, partial)
            np.savez(file, **contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> dict[str, np.ndarray]:
    """Nothing is unpickled. A file that opens but cannot be read raises a ValueError."""
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                if zipfile.ZipFile(file).testzip():
                    raise ValueError("a checksum does not match")
                return dict(archive)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(error) from error
