"""How long to wait before trying again."""


def backoff(failures: int, first: float, longest: float = float("inf")) -> float:
    """Seconds after so many failures in a row: `first`, doubling up to `longest`."""
    return min(first * 2.0 ** min(failures - 1, 32), longest)
