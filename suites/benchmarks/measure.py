"""Run a command in an empty folder, and watch it from outside."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
MB = 1 << 20


@dataclass
class Measured:
    """`samples` holds, for each moment, the largest resident size of any one process and the server's own."""

    seconds: float = 0
    results: list = field(default_factory=list)
    samples: list = field(default_factory=list)
    survivors: list = field(default_factory=list)

    @property
    def peak(self):
        return max(sample["largest"] for sample in self.samples)


def measure(*command, files=None, every=None):
    """`every` is the seconds between samples. Sampling costs time, so timings go without it."""
    measured, seen = Measured(), set()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        started = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as running:
            while every and running.poll() is None:
                with contextlib.suppress(psutil.Error):
                    measured.samples.append(_sample(psutil.Process(running.pid), seen))
                time.sleep(every)
        measured.seconds = time.perf_counter() - started
        if running.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)[:200]} failed:\n{output.read()[-4000:]}")
        if (report := Path(folder, "report.json")).exists():
            measured.results = json.loads(report.read_text())["results"]
    measured.survivors = [
        each for each in seen if each.is_running() and each.status() != psutil.STATUS_ZOMBIE
    ]
    return measured


def measure_matrix(*options, **how):
    return measure(*PYTEST, "--ckpt-roundtrip", "--ckpt-report=report.json", *options, **how)


def _sample(top, seen):
    workers = top.children(recursive=True)
    seen.update(workers)
    lasting = [top, *top.children()]
    return {
        "largest": max(_high_water(each) for each in (top, *workers)),
        "disk": shutil.disk_usage(tempfile.gettempdir()).used,
        "lasting": sum(each.memory_info().rss for each in lasting),
        "descriptors": sum(each.num_fds() for each in lasting),
    }


def _high_water(process):
    """The kernel's record of the peak, so that a spike between two samples still counts."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return 0
