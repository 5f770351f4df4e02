"""Files of small user projects, for pytester."""

import shlex

ONE_TEST = ("--ckpt-roundtrip", "--ckpt-route=torch")

CASES = """
import torch
from pytest_ckpt import Case

class Lossy(torch.nn.Linear):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "bias"] = self.bias.detach().bfloat16()

def pytest_ckpt_cases():
    return [Case("sound", lambda: torch.nn.Linear(2, 3)), Case("lossy", lambda: Lossy(2, 3))]
"""


def outcomes(done, *fields):
    return {
        "/".join(result[field] for field in fields or ["case"]): result["outcome"] for result in done.results
    }


def rerun_arguments(result):
    program, *arguments = shlex.split(result["rerun"])
    assert program == "pytest"
    return arguments
