"""`python -m pytest_ckpt inspect PATH...` and `python -m pytest_ckpt diff A B`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence

from pytest_ckpt.core.errors import BadInput

SCHEMA = 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit 0 if all is sound or equal, 1 with findings, and 2 on bad input."""
    parser = argparse.ArgumentParser(
        "python -m pytest_ckpt",
        description="Judge checkpoints on disk. Both commands only read, and run no code from a file.",
        epilog=main.__doc__,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    inspect = commands.add_parser("inspect", help="say whether checkpoints are sound")
    inspect.add_argument("paths", nargs="+", metavar="PATH", help="a file, a checkpoint's folder, or a run's")
    inspect.set_defaults(run=_inspect)
    diff = commands.add_parser("diff", help="compare two checkpoints bitwise, across formats and shardings")
    diff.add_argument("a", metavar="A", help="the file or folder to go by")
    diff.add_argument("b", metavar="B", help="the one that should equal it")
    diff.set_defaults(run=_diff)
    for command in (inspect, diff):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(arguments)
    return int(options.run(options))


def _inspect(options: argparse.Namespace) -> int:
    from pytest_ckpt.inspection.inspect import inspect_checkpoint
    from pytest_ckpt.reports.inspection import describe_inspection

    results, errors = [], []
    for path in options.paths:
        try:
            results.append(inspect_checkpoint(path, progress=True))
        except BadInput as error:
            errors.append(_refuse(error))
            continue
        if not options.json:
            print("\n" * (len(results) > 1) + describe_inspection(results[-1]), flush=True)
    if options.json:
        _print_json(results=[dataclasses.asdict(each) for each in results], errors=errors)
    return 2 if errors else int(not all(results))


def _diff(options: argparse.Namespace) -> int:
    from pytest_ckpt.inspection.diff import diff_paths
    from pytest_ckpt.reports.inspection import describe_diff

    try:
        result = diff_paths(options.a, options.b, progress=True)
    except BadInput as error:
        errors = [_refuse(error)]
        if options.json:
            _print_json(results=[], errors=errors)
        return 2
    if options.json:
        _print_json(results=[dataclasses.asdict(result)], errors=[])
    else:
        print(describe_diff(result))
    return int(bool(result.findings))


def _refuse(error: BadInput) -> str:
    from pytest_ckpt.reports.text import printable

    print(printable(f"error: {error}").replace("\n", "\\n"), file=sys.stderr)
    return str(error)


def _print_json(**fields: object) -> None:
    print(json.dumps({"schema": SCHEMA, **fields}, indent=1))


if __name__ == "__main__":
    sys.exit(main())
