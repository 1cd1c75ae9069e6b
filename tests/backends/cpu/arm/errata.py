"""Finds the instruction sequences that a Cortex-A53 can get wrong, in code that starts a page."""

import numpy as np


def _words(code):
    return np.frombuffer(code[: len(code) // 4 * 4], "<u4")


def _touches_memory(words):
    return words & 0x0A000000 == 0x08000000


def multiply_adds_after_memory(code):
    """Erratum 835769."""
    words = _words(code)
    is_product = (words >> 24 == 0x9B) & np.isin(words >> 21 & 7, (0, 1, 5))
    adds = is_product & (words >> 10 & 31 != 31)
    return np.count_nonzero(_touches_memory(words[:-1]) & adds[1:])


def page_addresses_at_page_ends(code):
    """Erratum 843419: an ADRP, a load or store, and within two more, one based on that ADRP."""
    words = _words(code)
    return sum(
        any(
            word & 0x3B000000 == 0x39000000 and word >> 5 & 31 == words[at] & 31
            for word in words[at + 2 : at + 4]
        )
        for at in np.flatnonzero(words[:-1] & 0x9F000000 == 0x90000000)
        if at % 1024 >= 1022 and _touches_memory(words[at + 1])
    )
