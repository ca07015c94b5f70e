"""A Python program for each place where stacks appear. The first argument names what to run."""

import os
import sys
import time
from _thread import allocate_lock, start_new_thread


def three_parts(steps: bytes) -> None:
    for _ in range(3):
        for _ in steps:
            pass


def one_part(steps: bytes) -> None:
    for _ in steps:
        pass


def compute() -> None:
    """Shares the given seconds of CPU 75:25 between the code of two functions."""
    end = time.process_time() + float(sys.argv[2])
    chance = 1
    while time.process_time() < end:
        for _ in range(20):
            # Turns of one length can fall into step with the samples.
            chance = chance * 75 % 65537
            # A loop over bytes allocates nothing, so all its time is its function's own.
            steps = bytes(500 + chance % 3000)
            three_parts(steps)
            one_part(steps)


def nap() -> None:
    time.sleep(0.002)


def often() -> None:
    nap()


def seldom() -> None:
    nap()


def doze() -> None:
    """Sleeps 60 and 20 times, in stacks that differ only in a Python function."""
    for _ in range(20):
        often()
        often()
        often()
        seldom()


def receive(depth: int) -> None:
    if depth:
        receive(depth - 1)
    else:
        os.read(0, 1)


def hang() -> None:
    """Tells its pid outside its container, and then has one thread wait for input and one for a lock."""
    lock = allocate_lock()
    lock.acquire()
    start_new_thread(receive, (20,))
    print(os.readlink("/proc/self"), "hangs", flush=True)
    lock.acquire()


def mark() -> None:
    os.getpgid(0)


def mark_twice() -> None:
    """Each batch of a link defines its own frames, and these calls are in two."""
    mark()
    time.sleep(0.1)
    mark()


def leak() -> None:
    import ctypes

    ctypes.CDLL(None).malloc(7_777_777)


globals()[sys.argv[1]]()
