"""Turns Ctrl-C and SIGTERM into exceptions, since unwinding removes partial files.

An exception is lost if it is raised where code catches or ignores everything, as some imports and
all finalizers do. So a signal waits for an import to end, and one that was ignored is sent again.
"""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


def _is_importing(frame: FrameType | None) -> bool:
    while frame and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


class _Stopper:
    def __init__(self) -> None:
        self.number = 0  # of the signal, once one has come
        self.ended = False
        self._waiting = False
        self._raised: BaseException | None = None
        self._usual_hook = sys.unraisablehook

    def handle(self, number: int, frame: FrameType | None) -> None:
        """Raises, or waits for an import to end. A second signal stops an import that hangs."""
        self.number = number
        if _is_importing(frame) and not self._waiting:
            return self._send_later()
        self._raised = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        raise self._raised

    def notice_ignored(self, ignored: Any) -> None:
        if self._raised and ignored.exc_value is self._raised:
            return self._send_later()
        self._usual_hook(ignored)

    def _send_later(self) -> None:
        self._waiting = True
        _thread.start_new_thread(self._send_after_import, ())  # `threading` takes locks

    def _send_after_import(self) -> None:
        main = threading.main_thread().ident or 0
        time.sleep(0.01)
        while not self.ended and _is_importing(sys._current_frames().get(main)):
            time.sleep(0.01)
        self._waiting = False
        if self.ended:
            return
        if sys.platform == "win32":
            _thread.interrupt_main(signal.Signals(self.number))
        else:  # which also wakes the thread if it is waiting
            signal.pthread_kill(main, self.number)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Ends the block with a signal's exit code, whatever its exception became on the way."""
    stopper = _Stopper()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, stopper.handle))
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        sys.unraisablehook = stopper.notice_ignored
        try:
            yield
        finally:
            stopper.ended = True
            if stopper.number:
                raise SystemExit(128 + stopper.number)
