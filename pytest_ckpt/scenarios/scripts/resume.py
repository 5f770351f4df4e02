"""Stop a script after each save and start it again, in a chain, beside one whole run."""

from pytest_ckpt.checks.scripts.restarts import fault_of
from pytest_ckpt.scenarios.scripts.checkpoints import checkpoints_of
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial


def run(trial: ScriptTrial) -> None:
    chain(trial, checkpoints(trial))


def checkpoints(trial: ScriptTrial, every_operation: bool = False) -> dict[int, str]:
    """Make the whole run, and return its checkpoints if it ended well."""
    whole = trial.run_whole(every_operation)
    found = checkpoints_of(whole, trial.sandbox) if whole.launch.ok else {}
    if found and min(found) == len(whole.steps):
        trial.runs.cannot_restart = (
            f"the script saves only after its last step ({len(whole.steps)}), so there is nothing to resume. "
            "Pass arguments that make it save sooner, such as --save_steps 2"
        )
        return {}
    return found


def chain(trial: ScriptTrial, found: dict[int, str]) -> bool:
    """Each restart begins with the folders that the one before it left. True if all go on alike."""
    whole = trial.runs.whole
    saves, last = {save.step: save for save in whole.saves}, len(whole.steps)
    steps = [step for step in found if step < last]
    for step, following in zip(steps, [*steps[1:], last], strict=False):
        restart = trial.restart(saves[step].on_disks, found[step], step, following - step + 1)
        if fault_of(trial.runs, restart):
            return False
        for save in restart.run.saves:
            # A restart that names its folder anew, as by the time, has no checkpoint under the known name.
            if step + save.step == following and any(
                f"{name}/".startswith(f"{found.get(following)}/") for name in save.written
            ):
                saves[following] = save
    return bool(steps)
