"""Python stacks that are known beforehand. The first argument names what to run."""

import os
import sys
import time
from _thread import allocate_lock, start_new_thread


def spin(steps: int) -> None:
    for _ in range(steps):
        pass


def heavy(steps: int) -> None:
    spin(steps)
    spin(steps)
    spin(steps)


def light(steps: int) -> None:
    spin(steps)


def split() -> None:
    """Shares the CPU 75:25, in turns of about 100 microseconds, for the given seconds of it."""
    print("warm", flush=True)
    end = time.process_time() + float(sys.argv[2])
    chance = 1
    while time.process_time() < end:
        for _ in range(50):
            # Turns of one length can fall into step with the samples.
            chance = chance * 75 % 65537
            steps = 500 + chance % 3000
            heavy(steps)
            light(steps)


def long_wait() -> None:
    time.sleep(0.015)


def short_wait() -> None:
    time.sleep(0.005)


def asleep() -> int:
    """The time that this thread has not spent on a CPU or waiting for one."""
    with open("/proc/thread-self/schedstat", "rb") as file:
        running, queued, _ = map(int, file.read().split())
    return time.monotonic_ns() - running - queued


def waits() -> None:
    long = both = 0
    for _ in range(30):
        start = asleep()
        long_wait()
        long += asleep() - start
        short_wait()
        both += asleep() - start
    print('{"table":"planted","share":%f}' % (long / both))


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
