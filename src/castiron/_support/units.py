"""Large numbers, as people read them."""


def quantity(amount: float, unit: str) -> str:
    """As `12.6 MB` or `8.7 GFLOP`, in powers of 1000."""
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if amount >= size:
            return f"{amount / size:.1f} {prefix}{unit}"
    return f"{amount:.0f} {unit}"
