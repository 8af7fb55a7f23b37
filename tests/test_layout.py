"""Imports point down the list in BUILD.md, and the numerics touch no files or flags."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "physftm_jax"
FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "BUILD.md").read_text(), re.MULTILINE)
# The lowest folder that may import each of these.
OUTSIDE = {"absl": "cli", "tqdm": "cli"} | dict.fromkeys(
    ("xarray", "pandas", "netCDF4", "orbax", "matplotlib"), "io"
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_imports_point_one_way():
    paths, upward = list(SOURCE.glob("*/**/*.py")), []
    assert {path.relative_to(SOURCE).parts[0] for path in paths} == set(FOLDERS)
    for path in paths:
        for name in imports(path):
            package, _, rest = name.partition(".")
            needs = rest.partition(".")[0] if package == "physftm_jax" else OUTSIDE.get(package)
            if needs in FOLDERS and FOLDERS.index(needs) < FOLDERS.index(
                path.relative_to(SOURCE).parts[0]
            ):
                upward.append(f"{path.relative_to(SOURCE).parts[0]}/{path.name}: {name}")
    assert upward == []


def test_the_modules_beneath_the_folders_import_none_of_them():
    names = {name for path in SOURCE.glob("[a-z]*.py") for name in imports(path)}
    assert "jax" in names
    assert not {part for name in names for part in name.split(".")[:2]} & {*FOLDERS, *OUTSIDE}
