"""Who may use which page or slot."""

import heapq
from collections.abc import Iterable


class Allocator:
    """Hands out the numbers below `count`, lowest first, so that a sequence's pages tend to lie side by side."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._untouched = 0
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.count - self._untouched + len(self._returned)

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        numbers = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        first, self._untouched = self._untouched, self._untouched + count - len(numbers)
        return [*numbers, *range(first, self._untouched)]

    def give_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            heapq.heappush(self._returned, number)

    def audit(self, held: Iterable[int]) -> None:
        """Assert that every number is either free or in `held`, once."""
        assert sorted([*held, *self._returned]) == list(range(self._untouched))
