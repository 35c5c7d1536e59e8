"""Holds memory of known sizes, and adds to one deque for each line that it reads."""

import collections
import sys
import threading


class State:
    def __init__(self):
        self.by_user = {f"secret{number}": bytes([1]) * 1000 for number in range(8000)}
        self.recent = collections.deque((bytearray(b"x") * 4000 for _ in range(1000)), maxlen=5000)


def fill():
    frames.extend(bytes([2]) * 100_000 for _ in range(1500))


frames, state = [], State()
# A thread's blocks fill several of glibc's heaps.
worker = threading.Thread(target=fill)
worker.start()
worker.join()
shared = [bytes([3]) * 20_000 for _ in range(1000)]
index = dict(enumerate(shared))
print(flush=True)
for _ in sys.stdin:
    state.recent.extend(bytearray(b"x") * 4000 for _ in range(1000))
    print(flush=True)
