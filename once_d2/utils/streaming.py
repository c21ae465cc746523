"""Overlapping the stages of a stream, in constant memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = 1
) -> Iterator[Result]:
    """Like `map`, but up to `thread_count` items ahead. An exception is raised at its item's position."""
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch[Item](items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each produced in a background thread while the previous one is in use. None may be None."""
    for item in prefetch_map(lambda _: next(items, None), count()):
        if item is None:
            return
        yield item
