"""A service that makes its own traffic, for two minutes at most. usage: long_running.py leak|cap|flat|files|signals [FOLDER]"""

import collections
import os
import signal
import sys
import time

WAY = sys.argv[1]
audit, recent = [], collections.deque(maxlen=10**5)


def handle(number):
    reply = bytearray(b"secret") * 2000
    if WAY == "leak":
        audit.append(reply)
    elif WAY == "cap":
        recent.append(reply)
    elif WAY == "files":
        with open(f"{sys.argv[2]}/{number}", "wb") as file:
            file.write(reply)
    return sum(range(5000))


if WAY == "signals":
    signal.signal(signal.SIGUSR1, lambda *_: print("SIGUSR1", flush=True))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print(os.getpid(), os.getppid(), flush=True)
for number in range(24_000):
    handle(number)
    time.sleep(0.005)
