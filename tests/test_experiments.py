import io
import json
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from absl.testing import flagsaver

import physftm_jax as pf
import run as runner
from helpers import rmse, waves
from mock_glorys import write_year
from report import write_report

ROOT = Path(__file__).parent.parent


def command(folder, config, *flags):
    flagfile = ROOT / "experiments" / "configs" / f"{config}.flags"
    return [
        runner.__file__,
        f"--flagfile={flagfile}",
        "--profile=smoke",
        f"--work_dir={folder}",
        *flags,
    ]


def run(*arguments):
    """What the runner prints. It stays in this process, which has most of its code compiled."""
    with flagsaver.flagsaver(), redirect_stdout(io.StringIO()) as printed:
        runner.FLAGS(command(*arguments))
        runner.run_study(pf.ProgressBars())
    return printed.getvalue()


def table(folder, name):
    return pd.read_csv(folder / "results" / f"{name}.csv")


def report(folder):
    pages = [shutil.copy(ROOT / "docs" / name, folder) for name in ("results.md", "baselines.md")]
    write_report(folder / "results", folder, "smoke")
    return [Path(page).read_text() for page in pages]


def error_of_the_mean(folder):
    """The RMSE of the mean training trajectory on NS2D's test split."""
    known, truth = (
        xr.load_dataset(next(folder.glob(f"data/ns2d_*_{split}_*")))
        .drop_vars("forcing")
        .to_dataarray()
        for split in ("train", "test")
    )
    return rmse(known.mean("trajectory"), truth)


def test_the_compared_methods_beat_the_mean_and_are_kept(tmp_path):
    options = ["--datasets=ns2d", "--protocols=interval"]
    run(tmp_path, "compared", *options)
    rows = table(tmp_path, "rmse").set_index("method")
    assert len(rows) == 7
    assert rows.off_sup[~(rows.off_sup < 0.9 * error_of_the_mean(tmp_path))].to_dict() == {}
    assert np.isfinite(rows.off_miss).all()
    assert rows.divergence["pinn"] < rows.divergence["siren"]
    assert rows.undertrained[["pinn", "kriging"]].tolist() == [1, 0]
    assert f"| PINN † | {rows.off_sup['pinn']:.3g} |" in report(tmp_path)[1]

    run(tmp_path, "compared", *options, "--method=kriging,siren,siren_once", "--overwrite")
    again = table(tmp_path, "rmse").set_index("method")
    kept = ["off_sup", "train_seconds"]
    pd.testing.assert_frame_equal(again.loc[rows.index, kept], rows[kept])
    assert again.off_sup["siren_once"] == pytest.approx(error_of_the_mean(tmp_path), rel=0.2)


def test_every_study_runs_and_reaches_the_report(tmp_path):
    run(tmp_path, "rmse", "--sensor_ratios=0.03,0.15")
    rows = table(tmp_path, "rmse")
    columns = "dataset protocol sensor_ratio method profile s_sup off_sup s_miss off_miss"
    assert " ".join(rows.columns[:9]) == columns
    assert len(rows) == 12
    by_ratio = rows.pivot(index=["dataset", "protocol"], columns="sensor_ratio", values="off_sup")
    assert (by_ratio[0.15] < by_ratio[0.03]).all()
    described = json.loads((tmp_path / "results" / "runs" / f"{rows.run[0]}.json").read_text())
    assert described["settings"]["epochs"] == 40
    assert described["training"]["versions"]["numpy"] == np.__version__

    script = [sys.executable, *command(tmp_path, "rmse", "--sensor_ratios=0.03,0.15")]
    again = subprocess.run(script, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert again.count("already finished") == 12
    pd.testing.assert_frame_equal(table(tmp_path, "rmse"), rows)

    trained = [
        run(tmp_path, study, "--datasets=ns2d").count("Kept the factors")
        for study in ("ablation", "collocation", "off_grid", "sensor_count", "compression")
    ]
    assert trained == [4, 2, 0, 0, 2]
    assert "Kept the factors" not in run(
        tmp_path, "spatial", "--datasets=ns2d", "--sensor_ratios=0.15"
    )
    spatial = table(tmp_path, "spatial")
    assert spatial.off_sup.nunique() == 7
    assert (spatial.off_sup < 0.8 * error_of_the_mean(tmp_path)).all()
    assert table(tmp_path, "ablation").off_sup.nunique() == 5
    compressed, plain = table(tmp_path, "compression").off_sup
    assert compressed == pytest.approx(plain, rel=0.02)

    options = ["--datasets=ac2d", "--sensor_ratios=0.15", "--protocols=interval"]
    for study in ("default", "coverage"):
        run(tmp_path, study, *options)
    paper, default = table(tmp_path, "rmse").query("dataset == 'ac2d'").off_sup[-2:]
    assert default < paper
    assert 0.85 < table(tmp_path, "coverage").coverage[0] < 1

    options = ["--datasets=heat3d", "--sensor_ratios=0.15", "--protocols=interval"]
    run(tmp_path, "equation", *options)
    paper, guided = table(tmp_path, "rmse").query("dataset == 'heat3d'").off_sup[-2:]
    assert guided < paper
    run(tmp_path, "robustness", *options, "--variants=clean")
    assert table(tmp_path, "robustness").eval("off_sup < plain_off_sup").all()

    page, compared = report(tmp_path)
    assert "Not measured" not in page + compared
    assert f"| {rows.off_sup[0]:.3g} (0.0871) |" in page
    assert (tmp_path / "figures" / "sensor_count.png").exists()


@pytest.fixture(scope="module")
def years(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glorys")
    return [write_year(folder, year, days=48, levels=4, size=14) for year in (1995, 1993, 1994)]


def test_ocean3d_is_cut_in_order_within_each_file(years):
    ocean = pf.open_ocean3d(years, frames=20, sequences=5, levels=3)
    assert dict(ocean.uo.sizes) == {
        "trajectory": 5,
        "time": 20,
        "depth": 3,
        "latitude": 14,
        "longitude": 14,
    }
    starts = ["1993-01-01", "1993-01-21", "1994-01-01", "1994-01-21", "1995-01-01"]
    assert ocean.start.dt.strftime("%Y-%m-%d").values.tolist() == starts
    stored = xr.load_dataset(years[2]).vo[20:40, :3]
    assert stored.isnull().any()
    np.testing.assert_allclose(ocean.vo[3], stored, rtol=1e-6)
    with pytest.raises(pf.InputError, match="needs 90 frames and the longest file has 48"):
        pf.open_ocean3d(years)


def test_file_data_sets_run_from_memory(years, tmp_path):
    options = ["--sensor_ratios=0.15", "--protocols=interval", "--in_memory", "--temporal_epochs=0"]
    waves(120).to_netcdf(record := tmp_path / "record.nc")
    run(tmp_path, "ocean3d", f"--data={years[0].parent}/*.nc", *options)
    run(tmp_path, "globcurrent", f"--data={record}", "--window=8", *options)
    rows = table(tmp_path, "rmse")
    assert rows.dataset.tolist() == ["ocean3d", "globcurrent"]
    assert (rows.s_sup < rows.off_sup).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["record.nc", "results"]
