"""Work that is done on another thread, ahead of its use."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def prefetched[T, U](function: Callable[[T], U], items: Iterable[T], *, ahead: int) -> Generator[U]:
    """`map(function, items)`, with up to `ahead` further results made in the background."""
    pending: collections.deque[Future[U]] = collections.deque()
    with ThreadPoolExecutor(1) as worker:
        for item in items:
            pending.append(worker.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
