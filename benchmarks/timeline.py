"""Run Python code, and say where its time went: `python timeline.py OUT.json CODE`.

A second thread looks at the main thread's stack every few milliseconds. The first pattern that the stack has decides.
"""

import atexit
import json
import re
import sys
import threading
import time
from collections import Counter
from pathlib import Path

PATTERNS = [
    ("start", r"importlib"),
    ("compiling", r"jax/_src/(compiler|interpreters/(partial_eval|mlir))\.py|jax/\S+:(compile|lower)\b"),
    ("start", r":(first_state|enrol|loaded|open_data|load_run)\b|fedjax_rec/vertical/(tables|features)"),
    ("compiling", r":(compile_rounds|compile_ahead)\b"),
    ("rounds", r":(stretches|refitted|_advance)\b"),
    ("evaluation", r"fedjax_rec/(evaluation/|studies/auditing|runs/results/recommending)|:auc\b"),
]
PHASES = ["start", "compiling", "rounds", "evaluation", "the rest"]
INTERVAL_S = 0.01


def phase_of(frame):
    calls = []
    while frame:
        calls.append(f"{frame.f_code.co_filename}:{frame.f_code.co_name}")
        frame = frame.f_back
    stack = "\n".join(calls).replace("\\", "/")
    return next((phase for phase, pattern in PATTERNS if re.search(pattern, stack)), "the rest")


def watch(seconds):
    last = time.perf_counter()
    while True:
        time.sleep(INTERVAL_S)
        phase = phase_of(sys._current_frames().get(threading.main_thread().ident))  # noqa: SLF001
        now = time.perf_counter()
        seconds[phase] += now - last
        last = now


if __name__ == "__main__":
    _, out, code = sys.argv
    seconds = Counter(dict.fromkeys(PHASES, 0.0))
    threading.Thread(target=watch, args=[seconds], daemon=True).start()
    atexit.register(lambda: Path(out).write_text(json.dumps(seconds)))
    exec(code, {"__name__": "__main__"})
