"""How much CPU time the tests of scripts take here, against another checkout of the project.

    python -m suites.benchmarks.pretend_gpu OTHER_CHECKOUT [PYTEST ARGUMENTS]

Each checkout runs its own tests, and both run at once, so that a busy machine slows them alike. By default
the tests are the sound plain loops and the sound scripts on Trainer, PEFT and Accelerate.
"""

import ctypes
import os
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

TESTS = ["suites/scripts/test_gallery.py", "suites/scripts/test_libraries.py", "-k", "test_a_sound"]
PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds(checkout):
    """Of pytest and of every process below it, orphans too."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = [sys.executable, "-m", "pytest", "-q", "--durations=10", *(sys.argv[2:] or TESTS)]
    subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        old, new = pool.map(cpu_seconds, [Path(sys.argv[1]).resolve(), Path(__file__).parents[2]])
    print(f"{old:.0f} s there, {new:.0f} s here: {new / old:.2f} times as long")
