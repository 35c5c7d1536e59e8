"""Holds so many million blocks, leaks a little, and prints the longest stall and the peak of its watcher."""

import os
import sys
import time
from pathlib import Path

rows, log, longest, last = [], [], 0.0, time.monotonic()


def beat() -> None:
    global longest, last
    longest, last = max(longest, time.monotonic() - last), time.monotonic()


for thousand in range(1000 * int(sys.argv[1])):
    rows.append([f"row {thousand} {number}" for number in range(1000)])
    beat()
end = time.monotonic() + 15
while time.monotonic() < end:
    log.append("".join(str(number) for number in range(1000)))
    beat()
    time.sleep(0.002)

harness = Path(f"/proc/{os.getppid()}/status").read_text().split("PPid:")[1].split()[0]
peak = Path(f"/proc/{harness}/status").read_text().split("VmHWM:")[1].split()[0]
print("figures:", longest, int(peak) * 1024)
