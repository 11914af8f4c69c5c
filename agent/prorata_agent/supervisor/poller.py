"""The descriptors that the supervisor waits on, each with what to do when it is ready."""

import math
import select
from collections.abc import Callable


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}

    def watch(self, descriptor: int, handler: Callable[[], None]) -> None:
        """A handler may be called when there turns out to be nothing to read."""
        self._handlers[descriptor] = handler
        self._epoll.register(descriptor, select.EPOLLIN)

    def redirect(self, descriptor: int, handler: Callable[[], None]) -> None:
        """Give a descriptor that is watched already another handler."""
        self._handlers[descriptor] = handler

    def wake_when_writable(self, descriptor: int, wanted: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def unwatch(self, descriptor: int) -> None:
        del self._handlers[descriptor]
        self._epoll.unregister(descriptor)

    def wait(self, seconds: float) -> None:
        for descriptor, _ in self._epoll.poll(max(0, seconds) if seconds < math.inf else None):
            if handler := self._handlers.get(descriptor):
                handler()
