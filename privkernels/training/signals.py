"""Holds SIGINT and SIGTERM back until a step has ended and been saved."""

import signal
import threading
import time
from typing import Any, NoReturn


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._when = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # no other can set handlers
            self._handlers = {
                n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if not self.received:
            self.received, self._when = number, time.monotonic()
        # Launchers repeat a signal at once; a person who will not wait does so later.
        elif number == signal.SIGINT and time.monotonic() > self._when + 1:
            raise KeyboardInterrupt

    def obey(self, number: int) -> NoReturn:
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
