"""Binary search inside a kernel."""

from typing import Any, no_type_check

from numba.extending import register_jitable


@register_jitable
@no_type_check
def first_above(numbers: Any, low: int, high: int, limit: Any) -> int:
    """The first place in the ascending numbers[low:high] that holds more than `limit`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if numbers[middle] <= limit:
            low = middle + 1
        else:
            high = middle
    return low
