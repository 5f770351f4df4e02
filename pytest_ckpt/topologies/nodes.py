"""Machines that share no disk. Each has a folder of its own where a test would have one for all."""

import shutil
from pathlib import Path

from pytest_ckpt.compat.torch_distributed import receive_paths_as_own


def node_names(nodes: int) -> list[str]:
    return [f"ckpt-node-{node:0{len(str(nodes))}}" for node in range(nodes)]


def node_folders(checkpoint: Path, nodes: int) -> list[Path]:
    return [checkpoint / name / "checkpoint" for name in node_names(nodes)] if nodes > 1 else [checkpoint]


def enter_node(checkpoint: Path, node: int, nodes: int) -> None:
    node_folders(checkpoint, nodes)[node].mkdir(parents=True, exist_ok=True)
    receive_paths_as_own(node_names(nodes)[node], node_names(nodes))


def copy_lacking(sources: list[Path], target: Path) -> None:
    """Give the target each file that it has no namesake of, from the first source that has it."""

    def copy(source: str, name: str) -> None:
        if not Path(name).exists():
            shutil.copy2(source, name)

    for source in sources:
        if source != target and source.is_dir():
            shutil.copytree(
                source, target, copy_function=copy, dirs_exist_ok=True, ignore_dangling_symlinks=True
            )
