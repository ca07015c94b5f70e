"""Python stacks that are known beforehand. The first argument names what to run."""

import os
import sys
import time
from _thread import allocate_lock, start_new_thread


def spin() -> None:
    for _ in range(2000):
        pass


def heavy() -> None:
    spin()
    spin()
    spin()


def light() -> None:
    spin()


def split() -> None:
    """Shares the CPU 75:25, in turns of about 100 microseconds, for the given seconds of it."""
    print("warm", flush=True)
    end = time.process_time() + float(sys.argv[2])
    while time.process_time() < end:
        for _ in range(50):
            heavy()
            light()


def long_wait() -> None:
    time.sleep(0.45)


def short_wait() -> None:
    time.sleep(0.15)


def waits() -> None:
    start = time.monotonic()
    long_wait()
    middle = time.monotonic()
    short_wait()
    print('{"table":"planted","share":%f}' % ((middle - start) / (time.monotonic() - start)))


def mark(number: int) -> int:
    """Makes a system call that carries the number."""
    try:
        return os.getpgid(-number)  # the marked line
    except OSError:
        return 0


class Shop:
    def sell(self) -> None:
        mark(2)


def größe() -> object:
    yield mark(3)


async def task() -> None:
    mark(4)


def descend(depth: int) -> None:
    if depth:
        descend(depth - 1)
    else:
        mark(6)


def calls() -> None:
    """Reaches `mark` in each way that frames are linked."""
    mark(1)
    Shop().sell()
    next(größe())  # type: ignore[call-overload]
    try:
        task().send(None)
    except StopIteration:
        pass
    sorted([5], key=mark)
    descend(40)
    if os.fork() == 0:
        os._exit(mark(8))
    os.wait()
    done = allocate_lock()

    def in_thread() -> None:
        mark(7)
        done.release()

    done.acquire()
    start_new_thread(in_thread, ())
    done.acquire()


def churn() -> None:
    """Makes, calls and frees functions, so that each gets the memory of one before it."""
    for number in range(1000, 1300):
        names = {"mark": mark}
        exec(f"def made_{number}(): mark({number})\nmade_{number}()", names)  # noqa: S102
        names.clear()


globals()[sys.argv[1]]()
