"""Keeps memory in one way. usage: keepers.py WAY"""

import collections
import ctypes
import functools
import gc
import sys
import threading


class Plain:
    def __init__(self):
        self.name, self.turns = "plain", []


class Slotted:
    __slots__ = ("queue",)

    def __init__(self):
        self.queue = collections.deque()


def make_recorder():
    seen = []
    return lambda item: seen.append(item)


@functools.cache
def remembered(number):
    return bytes(50_000)


def in_a_cycle(size):
    cycle = [bytearray(size)]
    cycle.append(cycle)


log, plain, slotted, record, per_thread = [], Plain(), Slotted(), make_recorder(), threading.local()
users = {"secret_name": []}
per_thread.items = []
settings, text = Plain(), ""
setattr(settings, min(users), [])


def keep(way, item):
    ways = {
        "global": log.append,
        "attribute": plain.turns.append,
        "slot": slotted.queue.append,
        "closure": record,
        "key": users["secret_name"].append,
        "data": getattr(settings, min(users)).append,
        "thread": per_thread.items.append,
    }
    ways[way](item)


def main(way):
    global text
    results = []
    if way == "cycle":
        gc.disable()
    for number in range(16):
        if way == "local":
            results.append(bytes(50_000))
        elif way == "text":
            text += "a" * 50_000
        elif way == "cache":
            remembered(number)
        elif way == "reference":
            for _ in range(50):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object([bytes(1000)]))
        elif way in ("cycle", "garbage"):
            in_a_cycle(50_000 if way == "cycle" else 4 << 20)
        else:
            keep(way, bytes(50_000))
        ctypes.CDLL(None).plateau_round()


main(sys.argv[1])
