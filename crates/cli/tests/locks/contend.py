"""As contend.c, for Python. `hog_gil` also keeps the GIL while `want_gil` needs it."""

import concurrent.futures
import ctypes
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

IS_STUCK = len(sys.argv) > 2
ROUNDS = 1 if IS_STUCK else 5
HOLD = 0.004
go, done = os.pipe(), os.pipe()
lock, rlock = threading.Lock(), threading.RLock()
waited_ns = 0
# Its functions are called with the GIL held.
holding_gil = ctypes.PyDLL(None)


def sleeps_on_lock(thread: threading.Thread) -> bool:
    """A thread that stays in one futex call although this one lets go of the GIL."""
    path = f"/proc/self/task/{thread.native_id}/"
    seen = []
    for _ in range(2):
        with open(path + "wchan") as wchan, open(path + "schedstat") as runs:
            seen.append((wchan.read(), runs.read()))
        time.sleep(0.001)
    return seen[0] == seen[1] and "futex" in seen[0][0]


def keep(waiter: threading.Thread) -> None:
    os.write(go[1], b".")
    while not sleeps_on_lock(waiter):
        pass
    if IS_STUCK:
        print("ready", flush=True)
        sys.stdin.readline()
    time.sleep(HOLD)


def hold_lock(waiter: threading.Thread) -> None:
    with lock:
        keep(waiter)


def wait_lock() -> None:
    with lock:
        pass


def hold_rlock(waiter: threading.Thread) -> None:
    with rlock:
        keep(waiter)


def wait_rlock() -> None:
    with rlock:
        pass


def hog_gil(_waiter: threading.Thread) -> None:
    holding_gil.write(go[1], b".", 1)
    holding_gil.usleep(20_000)


def want_gil() -> None:
    pass


def wait_in_turns(wait: Callable[[], None]) -> None:
    global waited_ns
    for _ in range(ROUNDS):
        os.write(done[1], b".")
        os.read(go[0], 1)
        start_ns = time.monotonic_ns()
        wait()
        waited_ns += time.monotonic_ns() - start_ns
    os.write(done[1], b".")


def idle(wait: Callable[[], Any]) -> None:
    threading.Thread(target=wait, daemon=True).start()


def main() -> None:
    global waited_ns
    pool = concurrent.futures.ThreadPoolExecutor(1)
    waits: list[Callable[[], Any]] = [queue.Queue().get, queue.SimpleQueue().get]
    for wait in [*waits, threading.Event().wait, threading.Semaphore(0).acquire]:
        idle(wait)
    for name, hold, turn in (("lock", hold_lock, wait_lock), ("rlock", hold_rlock, wait_rlock), ("gil", hog_gil, want_gil)):
        if IS_STUCK and name not in sys.argv[2].split(","):
            continue
        waited_ns = 0
        waiter = threading.Thread(target=wait_in_turns, args=(turn,))
        waiter.start()
        for _ in range(ROUNDS):
            pool.submit(time.sleep, 0.001).result()
            os.read(done[0], 1)
            hold(waiter)
        os.read(done[0], 1)
        waiter.join()
        print(json.dumps({"table": "planted", "name": name, "waited_ns": waited_ns}), flush=True)


main()
