"""A vector of small counts in one integer, so that adding, hashing and comparing are one step."""

BITS = 16
MASK = (1 << BITS) - 1


def total(counts: int) -> int:
    """The sum of the counts, as casting out nines gives the sum of a number's digits."""
    return counts % MASK
