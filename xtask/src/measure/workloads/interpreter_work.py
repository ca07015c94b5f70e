"""Keeps the interpreter busy with JSON, regex and sorting for a number of CPU seconds."""

import json
import random
import re
import sys
import time


def work(seconds: float) -> None:
    numbers = random.Random(1)
    records = [
        {"id": n, "name": f"user{numbers.randrange(10**6)}", "tags": [n % 7, n / 3]}
        for n in range(2000)
    ]
    while time.process_time() < seconds:
        text = json.dumps(records)
        names = re.findall(r'"user(\d+)"', text)
        names.sort(key=int)
        sorted(json.loads(text), key=lambda record: record["name"])


work(float(sys.argv[1]))
