"""Raises KeyboardInterrupt at each point where a signal's handler could."""

import itertools
import sys
import threading
from pathlib import Path

import gpurt

PATIENCE = 60
_PACKAGE = str(Path(gpurt.__file__).parent)


def interrupted(action, point, files=(_PACKAGE,)):
    """The KeyboardInterrupt, or None if `action` has fewer points.

    Python runs handlers as a function starts and as a call returns. The points are those in `files`, and in
    what they call directly. While the exception lives it keeps every frame, as it does at a prompt.
    """
    count = itertools.count()

    def is_chosen(frame):
        return frame is not None and any(name in frame.f_code.co_filename for name in files)

    def profile(frame, event, _):
        name = frame.f_code.co_filename
        if event not in ("call", "c_return") or "emulator" in name or name == __file__:
            return  # the emulator stands for compiled code
        if not (is_chosen(frame) or is_chosen(frame.f_back)):
            return
        if not name.endswith(("weakref.py", "_weakrefset.py")) and next(count) == point:
            raise KeyboardInterrupt

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # one in a finalizer is only printed
    try:
        sys.setprofile(profile)
        action()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return KeyboardInterrupt() if next(count) > point else None


def in_another_thread(action):
    """Its result. A lock that this thread has leaked would let this thread through."""
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert results, "it hangs" if thread.is_alive() else "it failed"
    return results[0]
