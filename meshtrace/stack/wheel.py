"""This installation as a wheel, so that the monitor's image can be built with no checkout and no registry."""

from __future__ import annotations

import base64
import hashlib
import io
import zipfile
from importlib import metadata
from pathlib import Path

from meshtrace.version import __version__

NAME = f"meshtrace-{__version__}-py3-none-any.whl"
_PACKAGE = Path(__file__).parents[1]
_INFO = f"meshtrace-{__version__}.dist-info"


def of_this_installation() -> bytes:
    """The same bytes each time, so that writing it again changes nothing."""
    own = (path for path in sorted(_PACKAGE.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    contents = {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in own}
    installed = metadata.distribution("meshtrace")
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        contents[f"{_INFO}/{name}"] = (installed.read_text(name) or "").encode()
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{_INFO}/RECORD"] = "".join((*rows, f"{_INFO}/RECORD,,\n")).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in contents.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
