"""The docs' examples run, and the reference is complete.

A Python block that starts with `# <file>` is written to that file, and a diff block edits it.
A command that ends in `# passes` or
`# fails with <text>` is run.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest

from pytest_ckpt.core.result import CODES
from pytest_ckpt.plugin import options

ROOT = Path(__file__).parents[2]
STEP = re.compile(
    r"```python\n# (\S+)\n(.*?)```"
    r"|^(pytest|python) ([^\n]*?)  # (passes|fails with [^\n]+)|```text\n(.*?)```"
    r"|```diff\n# (\S+)\n(.*?)```",
    re.S | re.M,
)


@pytest.mark.parametrize(
    "pages",
    [
        "ci.md",
        "models.md",
        "scripts.md commands.md",
        pytest.param("cluster.md", marks=pytest.mark.slow),
        "save-code.md",
        "order.md",
        "crashes.md",
        pytest.param("scenarios.md scenarios/*", marks=pytest.mark.slow),
        pytest.param("strategies.md", marks=pytest.mark.slow),
        "inspect.md",
        "other-models.md",
        pytest.param("deepspeed.md", marks=pytest.mark.slow),
        pytest.param("lightning.md", marks=pytest.mark.slow),
        pytest.param("meshes.md", marks=pytest.mark.slow),
        pytest.param("nodes.md", marks=pytest.mark.slow),
    ],
)
def test_the_examples_do_as_they_say(run, pytester, pages):
    text = "".join(page.read_text() for each in pages.split() for page in sorted(ROOT.glob(f"docs/{each}")))
    done = None
    for file, code, program, command, ending, shown, edited, diff in STEP.findall(text):
        if file:
            (pytester.path / file).write_text(code)
        elif edited:
            for old, new in re.findall(r"((?:^-.*\n)+)((?:^\+.*\n)+)", diff, re.M):
                old, new = (re.sub(r"^.", "", each, flags=re.M) for each in (old, new))
                source = (pytester.path / edited).read_text()
                assert old in source
                (pytester.path / edited).write_text(source.replace(old, new))
        elif shown:
            assert shown in done.text
        elif program == "python":
            done = pytester.run(sys.executable, *shlex.split(command))
            done.text = done.stdout.str() + "\n"
            assert done.ret == (0 if ending == "passes" else 1)
            assert ending == "passes" or ending.removeprefix("fails with ") in done.text
        else:
            done = run(*shlex.split(command))
            assert done.ret == (0 if ending == "passes" else 1)
            assert ending.removeprefix("fails with ").replace("passes", " passed") in done.text
    assert done


def test_the_reference_has_every_option_and_code():
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = [f"--ckpt-{name}" for name in (*options.ACTIONS, *options.FLAGS, *options.LISTS, *options.VALUES)]
    assert [name for name in (*names, *CODES) if f"| `{name}` |" not in reference] == []


def test_every_link_leads_to_a_page():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
