"""Makes programs whose truth is known from how they were put together, and watches each for real.

usage: generated.py HARNESS FIRST_SEED COUNT [--properties] [--keep FOLDER]

A program is one to four phases. The main one takes several times as long as any other. Each allocates much, little or
nothing besides what it keeps. Exits with 1 if any promise is broken.
"""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

MIB = 1 << 20
MAIN_SECONDS = 2.4
# What tracemalloc counts for a waiting task, with its coroutine and the event that it waits for.
TASK_BYTES = 2100
# The ways to keep memory: without a bound, and with one.
UNBOUNDED = {
    "python": ["list", "dict", "attribute", "cache", "lost", "task"],
    "c": ["linked", "vector", "lost"],
}
BOUNDED = {"python": ["deque", "lru", "queue", "ring"], "c": ["ring"]}


@dataclass(frozen=True)
class Phase:
    seconds: float
    steps: int
    churn: str
    keeps: str | None = None
    block_bytes: int = 0
    runs_in: str = "main"
    has_marks: bool = False

    def leaks(self):
        return self.keeps in UNBOUNDED["python"] + UNBOUNDED["c"]

    def kept_bytes(self):
        entry_bytes = self.block_bytes + (TASK_BYTES if self.keeps == "task" else 0)
        return entry_bytes * (self.steps // 8 if self.keeps == "ring" else self.steps)


@dataclass(frozen=True)
class Program:
    language: str
    phases: tuple[Phase, ...]
    is_forked: bool

    def main(self):
        return max(self.phases, key=lambda phase: phase.seconds)

    def is_flat(self):
        return not any(phase.leaks() for phase in self.phases)


def random_phase(rng, language, is_main):
    seconds = MAIN_SECONDS if is_main else rng.uniform(0.1, 0.6)
    runs_in = rng.choice(["main", "main", "thread"] + ["asyncio"] * (language == "python"))
    return Phase(
        seconds,
        rng.randint(100, 500) if is_main else rng.randint(30, 100),
        rng.choice(["much", "little", "nothing"]),
        runs_in=runs_in,
        has_marks=is_main and rng.random() < 0.25,
    )


def keeping(rng, phase, ways):
    keeps, total_bytes = rng.choice(ways), MIB * 2 ** rng.uniform(0.5, 5.5)
    runs_in = "asyncio" if keeps == "task" else phase.runs_in
    return replace(phase, keeps=keeps, block_bytes=int(total_bytes / phase.steps), runs_in=runs_in)


def random_program(seed):
    rng = random.Random(seed)
    language, count = rng.choice(["python", "python", "c"]), rng.randint(1, 4)
    main = rng.randrange(count)
    phases = [random_phase(rng, language, index == main) for index in range(count)]
    if rng.random() < 0.4:
        index = rng.choice([main, rng.randrange(count)])
        phases[index] = keeping(rng, phases[index], BOUNDED[language])
    if rng.random() < 0.55:
        index = rng.randrange(count)
        phases[index] = keeping(rng, phases[index], UNBOUNDED[language])
    return Program(language, tuple(phases), rng.random() < 0.15)


def with_brief_phase(program, rng):
    phases = list(program.phases)
    phases.insert(rng.randint(0, len(phases)), random_phase(rng, program.language, False))
    return replace(program, phases=tuple(phases))


def with_leak(program, rng):
    """None if every phase already keeps something."""
    phases = list(program.phases)
    free = [index for index, phase in enumerate(phases) if phase.keeps is None]
    if not free:
        return None
    index = rng.choice(free)
    phases[index] = keeping(rng, phases[index], UNBOUNDED[program.language])
    return replace(program, phases=tuple(phases))


PYTHON_START = """import asyncio, collections, ctypes, functools, json, os, queue, threading, time
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
class Store:
    def __init__(self):
        self.items = []
async def hold(block):
    await asyncio.Event().wait()
loop = asyncio.new_event_loop()
"""


def python_phase(number, phase):
    name, block, steps = f"held_{number}", f'b"x" * (size_{number} + 0)', phase.steps
    cached = f"def {name}(key):\n    return {block}  # keeps {number}"
    holder, keep = {
        None: ("", "pass"),
        "list": (f"{name} = []", f"{name}.append({block})"),
        "dict": (f"{name} = {{}}", f"{name}[str(step)] = {block}"),
        "attribute": (f"{name} = Store()", f"{name}.items.append({block})"),
        "cache": (f"@functools.cache\n{cached}", f"{name}(step)"),
        "lost": ("", f"ctypes.memset(libc.malloc(size_{number}), 1, size_{number})"),
        "task": (f"{name} = set()", f"{name}.add(loop.create_task(hold({block})))"),
        "deque": (f"{name} = collections.deque(maxlen={3 * steps})", f"{name}.append({block})"),
        "lru": (f"@functools.lru_cache({2 * steps})\n{cached}", f"{name}(step)"),
        "queue": (f"{name} = queue.Queue({2 * steps})", f"{name}.put({block})"),
        "ring": (f"{name} = [None] * {steps // 8}", f"{name}[step % len({name})] = {block}"),
    }[phase.keeps]
    pause, is_async = phase.seconds / steps, phase.runs_in == "asyncio"
    sleep = f"await asyncio.sleep({pause})" if is_async else f"time.sleep({pause})"
    work = {
        # About as long as the sleep would be.
        "much": f"for _ in range({max(1, round(pause / 1e-4))}): json.loads(json.dumps([{{'id': n}} for n in range(100)]))",
        "little": f"words = str(step).split(); {sleep}",
        "nothing": sleep,
    }[phase.churn]
    body = [keep + ("" if "# keeps" in holder else f"  # keeps {number}"), work]
    body += ["await asyncio.sleep(0)"] * is_async + ["libc.plateau_round()"] * phase.has_marks
    call = {
        "main": f"phase_{number}()",
        "thread": f"worker = threading.Thread(target=phase_{number}); worker.start(); worker.join()",
        "asyncio": f"loop.run_until_complete(phase_{number}())",
    }[phase.runs_in]
    head = f"size_{number} = {phase.block_bytes}\n{holder}\n{'async ' * is_async}def phase_{number}():\n"
    return head + f"    for step in range({steps}):\n" + "".join(f"        {line}\n" for line in body), call


def python_source(program):
    definitions, calls = zip(*(python_phase(*numbered) for numbered in enumerate(program.phases)))
    fork = "if os.fork():\n    os.wait()\n    os._exit(0)\n" * program.is_forked
    return PYTHON_START + "".join(definitions) + fork + "\n".join(calls) + "\n"


C_START = """#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
void plateau_round(void) __attribute__((weak));
static void churn(int times) {
    while (times--) {
        void *blocks[100];
        for (int n = 0; n < 100; n++) blocks[n] = memset(malloc(20 + 3 * n), n, 20);
        for (int n = 0; n < 100; n++) free(blocks[n]);
    }
}
"""


def c_phase(number, phase):
    name, size, steps = f"held_{number}", phase.block_bytes, phase.steps
    block = f"memset(malloc({size}), 1, {size})"
    holder, keep = {
        None: ("", ""),
        "linked": (f"void *{name};", f"void **node = {block}; *node = {name}; {name} = node;"),
        "vector": (f"void **{name};", f"{name} = realloc({name}, 8 * step + 8); {name}[step] = {block};"),
        "lost": ("", f"{block};"),
        "ring": (
            f"void *{name}[{steps // 8}];",
            f"free({name}[step % {steps // 8}]); {name}[step % {steps // 8}] = {block};",
        ),
    }[phase.keeps]
    sleep = f"usleep({round(1e6 * phase.seconds / steps)});"
    work = {
        "much": f"churn({round(phase.seconds / steps / 3e-6)});",
        "little": f"free(malloc(50)); {sleep}",
        "nothing": sleep,
    }[phase.churn]
    body = [f"{keep}  // keeps {number}", work] + ["plateau_round();"] * phase.has_marks
    lines = "".join(f"        {line}\n" for line in body)
    loop = f"    for (int step = 0; step < {steps}; step++) {{\n{lines}    }}\n"
    call = {
        "main": f"phase_{number}(0);",
        "thread": f"pthread_create(&worker, 0, phase_{number}, 0); pthread_join(worker, 0);",
    }[phase.runs_in]
    return f"{holder}\nvoid *phase_{number}(void *unused) {{\n{loop}    return 0;\n}}\n", call


def c_source(program):
    definitions, calls = zip(*(c_phase(*numbered) for numbered in enumerate(program.phases)))
    lines = ["pthread_t worker;"] + ["if (fork()) return wait(0) < 0;"] * program.is_forked + list(calls)
    return C_START + "".join(definitions) + "int main(void) {\n    " + "\n    ".join(lines) + "\n}\n"


def watch(harness, program, stem):
    """The report, and the file that the program is in."""
    is_python = program.language == "python"
    file = stem.with_suffix(".py" if is_python else ".c")
    file.write_text(python_source(program) if is_python else c_source(program))
    if not is_python:
        subprocess.run(["cc", "-O0", "-g", "-w", "-pthread", "-fPIC", "-pie", file, "-o", stem], check=True)
    reports = ["--no-series", "--json", f"{stem}.json", "--evidence", f"{stem}.evidence"]
    command = [sys.executable, file] if is_python else [stem]
    run = subprocess.run([harness, "watch", *reports, "--", *command], capture_output=True, check=False)
    stem.with_suffix(".txt").write_bytes(run.stdout + run.stderr)
    assert run.returncode in (0, 1, 3), run.stdout + run.stderr
    return json.loads(stem.with_suffix(".json").read_text()), file


def broken_promises(program, report, file):
    if program.main().leaks() and report["verdict"] == "clean":
        yield "a leak in the main work is clean"
    if sum(entry["bytes"] for entry in report["balance"]) != report["balance_total_bytes"]:
        yield "the balance does not add up"
    lines = file.read_text().splitlines()
    for number, phase in enumerate(program.phases):
        if phase.keeps is None or phase.kept_bytes() <= MIB:
            continue
        line = next(
            f"{file.name}:{at}" for at, text in enumerate(lines, 1) if text.endswith(f"keeps {number}")
        )
        shown = [
            finding["bytes"]
            for finding in report["findings"] + report["undecided"]
            if any(path["frames"][0].endswith(line) for path in finding["paths"])
        ]
        if not shown:
            yield f"what phase {number} kept is not shown"
        elif abs(sum(shown) / phase.kept_bytes() - 1) > 0.15:
            yield f"phase {number} kept {phase.kept_bytes()} bytes, and {shown} are shown"


SEVERITY = ["clean", "inconclusive", "leak"]


def examine(arguments, folder, seed, is_second_try=False):
    """The program, its verdict and the promises that were broken."""
    program, rng = random_program(seed), random.Random(-seed)
    report, file = watch(arguments.harness, program, folder / f"program_{seed}")
    verdict, faults = report["verdict"], list(broken_promises(program, report, file))
    if arguments.properties:
        longer = watch(arguments.harness, with_brief_phase(program, rng), folder / f"longer_{seed}")[0]
        if longer["verdict"] != verdict:
            # A machine that starves one of the two runs can leave it with too few readings.
            if "inconclusive" in (verdict, longer["verdict"]) and not is_second_try:
                return examine(arguments, folder, seed, True)
            faults.append(f"a brief phase changed {verdict} to {longer['verdict']}")
        if leakier := with_leak(program, rng):
            worse = watch(arguments.harness, leakier, folder / f"leakier_{seed}")[0]
            if SEVERITY.index(worse["verdict"]) < SEVERITY.index(verdict):
                faults.append(f"a leak changed {verdict} to {worse['verdict']}")
    if faults or verdict == "inconclusive" or (program.is_flat() and verdict != "clean"):
        print(seed, verdict, faults, program, flush=True)
    return program, verdict, faults


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("harness")
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument(
        "--properties", action="store_true", help="also run each with a brief phase, and a leak"
    )
    parser.add_argument("--keep", type=Path, help="where to leave the programs and their reports")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(3) as pool:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
        results = list(pool.map(lambda seed: examine(arguments, folder, seed), seeds))
    tally = collections.Counter(
        ("flat" if program.is_flat() else "main leaks" if program.main().leaks() else "other keeps", verdict)
        for program, verdict, _ in results
    )
    broken = sum(bool(faults) for _, _, faults in results)
    print(*(f"{truth}, {verdict}: {count}" for (truth, verdict), count in sorted(tally.items())), sep="\n")
    print(f"programs with a broken promise: {broken}")
    flat = sum(count for (truth, _), count in tally.items() if truth == "flat")
    return int(broken > 0 or tally["flat", "leak"] > flat // 100)


sys.exit(main())
