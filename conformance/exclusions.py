"""The OpInfo entries that are left aside. Every other entry counts, whether it passes or not.

A pattern matches an entry's full name, as `name` or `name.variant`.
"""

from fnmatch import fnmatchcase

EXCLUDED = {
    "uninitialised, so random": """empty empty_like empty_permuted empty_strided new_empty
        new_empty_strided""",
    "sparse": "sparse.* to_sparse",
}


def reason_to_exclude(name: str) -> str | None:
    for reason, patterns in EXCLUDED.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return reason
    return None
