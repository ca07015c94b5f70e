"""Which system calls fail, in which process, and with what error.

    perfscope python -e 'syscalls:sys_exit_*/ret<0/' examples/python/syscall_errors.py -- CMD
"""

import errno
from collections import Counter
from typing import Any

MAX_ERRNO = 4095

failures: "Counter[tuple[int, str, int]]" = Counter()


def __sample__(event: Any) -> None:
    if -MAX_ERRNO <= event.ret < 0:
        failures[event._pid, event._event, -event.ret] += 1


def __interval__() -> None:
    print(f"{'COUNT':>9} {'PID':>8}  {'CALL':<20} ERROR")
    for (pid, name, number), count in failures.most_common():
        call = name.rpartition("sys_exit_")[2]
        print(f"{count:9} {pid:8}  {call:<20} {errno.errorcode.get(number, number)}")
    failures.clear()
