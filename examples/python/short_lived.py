"""Programs that come and go too fast for top: how often each ran, and for how long.

    perfscope python -e sched:sched_process_exec,sched:sched_process_exit \\
        examples/python/short_lived.py [MILLISECONDS]
"""

import sys
from collections import Counter
from typing import Any

LIMIT_NS = int(float(sys.argv[1]) * 1e6) if len(sys.argv) > 1 else 1_000_000_000

started: "dict[int, Any]" = {}
runs: "Counter[str]" = Counter()
lifetime_ns: "Counter[str]" = Counter()


def sched__sched_process_exec(event: Any) -> None:
    # An event may be kept for as long as it is needed.
    started[event.pid] = event


def sched__sched_process_exit(event: Any) -> None:
    start = started.pop(event.pid, None)
    if start is not None and event._time - start._time < LIMIT_NS:
        runs[start.filename] += 1
        lifetime_ns[start.filename] += event._time - start._time


def __lost__(start: int, end: int) -> None:
    # An exit may have been missed, and its pid used again.
    started.clear()


def __interval__() -> None:
    print(f"{'RUNS':>7} {'MEAN(ms)':>10}  PROGRAM")
    for program, count in runs.most_common():
        # repr() keeps a hostile file name from steering the terminal.
        print(f"{count:7} {lifetime_ns[program] / count / 1e6:10.3f}  {program!r}")
    runs.clear()
    lifetime_ns.clear()
