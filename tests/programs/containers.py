"""Fills containers in one way, with a mark after each step. usage: containers.py WAY"""

import asyncio
import collections
import ctypes
import functools
import queue
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

STEPS, SIZE = 40, 50_000
recent, huge = collections.deque(maxlen=100), collections.deque(maxlen=10**12)
long = collections.deque(maxlen=200_000)
few, jobs, waiting = collections.deque(maxlen=4), queue.Queue(100), asyncio.Queue(100)
by_age, log, other_log, known, tasks = collections.OrderedDict(), [], [], weakref.WeakSet(), set()
loop, pool, never = asyncio.new_event_loop(), ThreadPoolExecutor(2), threading.Event()


class Job:
    def __init__(self):
        self.data = bytearray(SIZE)


@functools.lru_cache(100)
def cached(key):
    return Job()


@functools.lru_cache(100)
def history_of(user):
    return []


async def serve(job):
    await asyncio.Event().wait()  # waits


def step(way, number):
    if way == "deque":
        recent.append(Job())
    elif way == "long":
        long.extend(bytes(100) for _ in range(3000))
    elif way == "lru":
        cached(number)
    elif way == "queue":
        jobs.put(Job())
    elif way == "asyncio":
        waiting.put_nowait(Job())
    elif way == "turnover":
        by_age[number] = Job()
        if len(by_age) > 28:
            by_age.popitem(last=False)
    elif way == "huge":
        huge.append(Job())
    elif way == "both":
        log.append(cached(number))
    elif way == "some":
        (recent if number % 4 else log).append(Job())
    elif way == "inside":
        history_of(number % 3).append(Job())
    elif way == "swelling":
        few.append(bytearray(SIZE * number))
    elif way == "two":
        log.append(Job())
        other_log.append(Job())
    elif way == "weak":
        log.extend(Job() for _ in range(20))
        known.update(log[-20:])
    elif way == "tasks":
        tasks.add(loop.create_task(serve(Job())))
        loop.run_until_complete(asyncio.sleep(0))
    elif way == "threads":
        threading.Thread(target=never.wait, daemon=True).start()  # starts
    elif way == "pool":
        both = threading.Barrier(2 if number == 30 else 1)
        list(pool.map(lambda _: both.wait(), range(both.parties)))


for number in range(STEPS):
    step(sys.argv[1], number)
    ctypes.CDLL(None).plateau_round()
