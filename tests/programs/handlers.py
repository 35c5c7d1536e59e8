"""Leaks through one helper. usage: handlers.py audit[,trace]"""

import ctypes
import sys

kept = []


def remember(size):
    kept.append(bytes(size))


def audit():
    remember(50_000)


def trace():
    remember(30_000)


def route(name):
    globals()[name]()


def handle():
    for name in sys.argv[1].split(","):
        route(name)


for _ in range(8):
    handle()
    ctypes.CDLL(None).plateau_round()
