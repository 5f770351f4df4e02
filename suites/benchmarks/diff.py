"""`diff` against `cmp` on two 4 GB files: `python -m suites.benchmarks.diff [REPEATS]`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from suites.benchmarks.measure import MB

SIZE = 4 << 30
LAYOUTS = {"256 tensors": 256, "one tensor": 1}
DIFF = (sys.executable, "-m", "pytest_ckpt", "diff")


def write(file, count):
    size = SIZE // count
    entry = {"dtype": "BF16", "shape": [size // 8192, 4096]}
    header = json.dumps({f"w{i}": entry | {"data_offsets": [i * size, (i + 1) * size]} for i in range(count)})
    with open(file, "wb") as opened:
        opened.write(len(header).to_bytes(8, "little") + header.encode())
        opened.writelines([os.urandom(MB)] * (SIZE // MB))


def run(command, code):
    """Seconds on the clock and on a core, and the peak of resident memory."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if (found := os.waitstatus_to_exitcode(status)) != code:
        sys.exit(f"{command} exited with {found}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss << 10


def flip_last_bit(file):
    with open(file, "r+b") as opened:
        opened.seek(-2, os.SEEK_END)
        byte = opened.read(1)[0]
        opened.seek(-2, os.SEEK_END)
        opened.write(bytes([byte ^ 1]))


def main(repeats=3):
    is_met = True
    for label, count in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            a, b = (Path(folder, f"{name}.safetensors") for name in "ab")
            write(a, count)
            shutil.copyfile(a, b)
            os.sync()
            for code, state in enumerate(("equal", "one bit differs at the end")):
                pairs = [(run(("cmp", a, b), code), run((*DIFF, a, b), code)) for _ in range(repeats)]
                theirs, ours = ([*map(min, zip(*side, strict=True))] for side in zip(*pairs, strict=True))
                print(f"{label}, {state}: {ours[2] / MB:.0f} MB", flush=True)
                for index, kind in enumerate(("elapsed", "processor")):
                    ratio = ours[index] / theirs[index]
                    print(f"  {kind}: cmp {theirs[index]:.2f} s, diff {ours[index]:.2f} s, {ratio:.2f} times")
                is_met &= ours[0] <= 3 * theirs[0] and ours[2] <= 1 << 30
                flip_last_bit(b)
    sys.exit(0 if is_met else "diff took more than 3 times as long as cmp, or more than 1 GB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
