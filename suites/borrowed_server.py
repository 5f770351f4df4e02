"""A plugin by which a pytest run under test forks its workers from the server of the run that tests it."""

import os
import socket
import time
from pathlib import Path

from pytest_ckpt.plugin import runtime
from pytest_ckpt.workers.client import Server

VARIABLE = "CKPT_BORROWED_SERVER"


class Lasting:
    """Stands for the server's process, which belongs to the lender."""

    def poll(self):
        return None

    def wait(self, timeout):
        time.sleep(timeout)


class Borrowed(Server):
    def __init__(self, scratch, descriptor, second=None):
        self._hash_seed, self._second = "0", second and Borrowed(scratch, second)
        self._control, self.scratch = socket.socket(fileno=int(descriptor)), Path(scratch)
        self._process, self._wanted, self._modules_seen, self._sent = Lasting(), {}, 0, 0

    def restart_if_outdated(self):
        pass


def pytest_addoption(pluginmanager):
    if lent := os.environ.pop(VARIABLE, None):  # Not for xdist's workers, which lack the descriptor.
        pluginmanager.get_plugin("pytestconfig").stash[runtime._SERVER] = Borrowed(*lent.rsplit(" ", 2))
