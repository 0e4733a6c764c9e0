"""Names of files, directories and MLflow records. Both functions define stored names."""

import hashlib
import json
import re
from typing import Any
from urllib.parse import quote


def compute_digest(*values: Any) -> str:
    """Return 16 hexadecimal digits that identify JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def slugify(name: str) -> str:
    """Map distinct names to distinct strings that are valid in paths, metric keys and model names."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    prefix = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    suffix = compute_digest(quote(name, errors="surrogateescape"))[:6]
    return f"{prefix or 'domain'}-{suffix}"
