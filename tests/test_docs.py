"""Runs the demo, the notebooks, and every `python` and `console` example in the README and docs."""

import re
import shlex
from pathlib import Path

import nbformat
import pytest
import xarray as xr
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync

from helpers import rmse
from physftm_jax.cli import flags
from physftm_jax.cli.main import COMMANDS, main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(
        r"^```(python|console)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    assert main(["demo", f"--out={folder / 'demo'}"]) == 0
    return folder


def test_the_demo_beats_the_training_mean_and_keeps_its_files(workplace):
    folder = workplace / "demo"
    known, truth, rebuilt = (
        xr.load_dataset(folder / f"{name}.nc").vorticity
        for name in ("train", "truth", "reconstruction")
    )
    assert rmse(rebuilt, truth) < rmse(known.mean("trajectory"), truth) / 3
    assert (folder / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert main(["demo", f"--out={folder}"]) == 1


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, workplace, tmp_path, monkeypatch):
    (tmp_path / "demo").symlink_to(workplace / "demo")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in examples(page):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert (program, main(arguments)) == ("physftm", 0)


def test_every_flag_is_documented():
    manual = (ROOT / "docs" / "commands.md").read_text()
    for command in COMMANDS.values():
        names = flags.make_flags(f"{command.required} {command.optional}".split())
        assert [name for name in names if not re.search(rf"--(no)?{name}\b", manual)] == []


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One for all the notebooks, which then share its imports and compiled code."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=tmp_path_factory.mktemp("notebooks"))
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name
)
def test_notebooks_run_draw_and_end_in_checks(path, kernel):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    assert "\nassert " in code[-1].source
    assert f"(../notebooks/{path.name})" in (ROOT / "docs" / "python.md").read_text()

    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client = NotebookClient(notebook, kernel)
    client.execute()
    client.kc.stop_channels()
    assert any("image/png" in each.get("data", ()) for cell in code for each in cell.outputs)
