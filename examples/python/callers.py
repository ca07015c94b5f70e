"""The stacks that fire any event most often.

    perfscope python -g -e kmem:mm_page_alloc examples/python/callers.py [STACKS] -- CMD
"""

import sys
from collections import Counter
from typing import Any

SHOWN = int(sys.argv[1]) if len(sys.argv) > 1 else 10

stacks: "Counter[tuple[str, ...]]" = Counter()


def __sample__(event: Any) -> None:
    if "_callchain" not in event:
        sys.exit("callers.py needs stacks: add -g")
    stacks[tuple(frame["symbol"] for frame in event._callchain)] += 1


def __interval__() -> None:
    total = sum(stacks.values())
    for stack, count in stacks.most_common(SHOWN):
        print(f"{count} events ({count / total:.1%})")
        for symbol in stack:
            print("   ", symbol if symbol.isprintable() else repr(symbol))
    stacks.clear()
