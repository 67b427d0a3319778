"""Tells an exported file, which may be written again, from one that holds somebody's work."""

import hashlib
import re
from pathlib import Path

_SEAL = "// Nautilus replaces this file only while it is unedited. Checksum: "
_SEAL_LINE = re.compile(f"^{re.escape(_SEAL)}(\\w*)", re.MULTILINE)
_LARGEST_BYTES = 2**26


def sealed(header: str, rest: str) -> str:
    return f"{header}{_SEAL}{_checksum(header + rest)}\n{rest}"


def is_unedited_export(path: Path) -> bool:
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_BYTES:
            return False
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        return False
    seal = _SEAL_LINE.search(text)
    return seal is not None and seal[1] == _checksum(text[: seal.start()] + text[seal.end() :])


def _checksum(text: str) -> str:
    """Blind to white space, which editors and git change unasked."""
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:16]
