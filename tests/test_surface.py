"""What programs may rely on. A line that was in a release stays in surface.txt for good."""

import ast
from pathlib import Path

import pytest

import rorqual
import surface

PINNED = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("part", surface.PARTS)
def test_the_public_surface_is_as_pinned(part):
    pinned, found = {line for line in PINNED if line.startswith(f"{part}: ")}, set(surface.listed(part))
    assert not sorted(pinned - found), "Programs rely on these. Keep them working."
    assert not sorted(found - pinned), "These are new. Make them private, or document them and pin them."


def test_only_its_own_folder_touches_an_engines_private_members():
    """Others go through api/inside.py. A subclass's `self` and `super()` don't count."""
    package = Path(rorqual.__file__).parent
    private = {name for name in (*vars(rorqual.Engine), "_loop", "_prompts") if name[0] == "_" and name[1] != "_"}
    touched = [
        f"{path.relative_to(package)}:{node.lineno} {node.attr}"
        for path in package.rglob("*.py")
        if "api" not in path.relative_to(package).parts
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute)
        and node.attr in private
        and ast.unparse(node.value) not in ("self", "super()")
    ]
    assert not touched
