"""Turn the results into the tables and figures of docs/results.md and docs/baselines.md.

    python experiments/report.py

Each table replaces what stands between its two markers in the page. Where a row was measured more
than once, the latest counts.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags
from matplotlib.figure import Figure

HERE = Path(__file__).resolve().parent
KEYS = ["dataset", "protocol", "variant", "sensor_ratio"]
NAMES = {
    "ac2d": "AC2D",
    "ns2d": "NS2D",
    "heat3d": "Heat3D",
    "ocean3d": "Ocean3D",
    "globcurrent": "GlobCurrent",
    "random_drop_half": "random",
    "dataset": "Data",
    "sensor_ratio": "Sensors",
    "s_sup": "S-sup",
    "off_sup": "Off-sup",
    "s_miss": "S-miss",
    "off_miss": "Off-miss",
    "ssim": "SSIM",
    "pde": "PDE",
    "off_sup_lead": "Off-sup lead",
    "off_miss_lead": "Off-miss lead",
    "off_sup_gain": "Off-sup gain",
    "off_miss_gain": "Off-miss gain",
    "without_rkhs": "without RKHS",
    "physftm": "PhysFTM",
    "ftm_rkhs": "FTM-RKHS",
    "mlp_ftm": "MLP-FTM",
    "mlp_ftm_cg": "MLP-FTM with CG",
    "train_seconds": "Training, s",
    "seconds": "Each trajectory, s",
}
# The methods of the comparison, in the order of its tables.
COMPARED = {
    "default+equation": "ours, with the equation",
    "default": "ours, default",
    "paper": "ours, the paper's method",
    "sdift": "SDIFT",
    "lrtfr": "LRTFR",
    "recfno": "RecFNO",
    "siren": "SIREN",
    "pinn": "PINN",
    "kriging": "kriging",
    "gappy_pod": "gappy POD",
    "siren_once": "SIREN, trained once",
    "pinn_once": "PINN, trained once",
}
NAMES |= COMPARED
FLOW = ["divergence", "vorticity", "spectrum"]
OFF_SENSOR = ["off_sup", "off_miss"]
LEADS = [f"{name}_lead" for name in OFF_SENSOR]


def load(results: Path, table: str, profile: str, method: str = "paper") -> pd.DataFrame:
    """Our rows, with the published figures in columns that end in `_published`."""
    path, published = results / f"{table}.csv", HERE / "published" / f"{table}.csv"
    if not path.exists():
        return pd.DataFrame()
    ours = pd.read_csv(path).query("profile == @profile and method == @method")
    keys = [key for key in KEYS if key in ours]
    ours = ours.drop_duplicates(keys, keep="last")
    if "protocol" in ours:
        ours = ours.sort_values(
            ["protocol", "sensor_ratio"], ascending=[False, True], kind="stable"
        )
    ours = _by_dataset(ours)
    if published.exists():
        theirs = pd.read_csv(published).set_index(keys).add_suffix("_published")
        ours = ours.join(theirs, on=keys)
    return ours


def load_compared(results: Path, profile: str) -> pd.DataFrame:
    """Every method's rows at 3% sensors. Of ours, only the paper's has published figures."""
    parts = [load(results, "rmse", profile, method) for method in COMPARED]
    rows = pd.concat(parts, ignore_index=True)
    if rows.empty:
        return rows
    rows = rows.query("sensor_ratio == 0.03 and dataset in ['ac2d', 'ns2d', 'heat3d']").copy()
    rows.loc[rows.method != "paper", rows.columns.str.endswith("_published")] = np.nan
    keys = ["dataset", "protocol", "sensor_ratio", "method"]
    theirs = pd.read_csv(HERE / "published" / "compared.csv").set_index(keys)
    rows = rows.fillna(rows[keys].join(theirs.add_suffix("_published"), on=keys))
    rows = rows.sort_values("protocol", ascending=False, kind="stable")
    return _by_dataset(rows).assign(undertrained=rows.get("undertrained", 0) == 1)


def _by_dataset(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("dataset", key=lambda c: c.map(list(NAMES).index), kind="stable")


def _label(name: str) -> str:
    return NAMES.get(name, name.replace("_", " "))


def markdown(frame: pd.DataFrame, columns: Sequence[str], digits: int = 3) -> str:
    """The keys and these columns, with each published figure in brackets after ours."""

    def cell(row: pd.Series, column: str) -> str:
        value, published = row[column], row.get(f"{column}_published")
        if column == "sensor_ratio":
            return f"{100 * value:g}%"
        if isinstance(value, str):
            named = column in ("method", "variant")
            return _label(value) + " †" * (named and row.get("undertrained") == 1)
        if pd.isna(value):
            return ""
        text = f"{value:.0f}" if value >= 100 else f"{value:.{digits}g}"
        return text if pd.isna(published) else f"{text} ({published:.{digits}g})"

    shown = [key for key in KEYS if key in frame] + list(columns)
    header = [_label(name)[0].upper() + _label(name)[1:] for name in shown]
    lines = [
        header,
        ["---"] * len(shown),
        *([cell(r, c) for c in shown] for _, r in frame.iterrows()),
    ]
    note = "\n\nPublished figures are in brackets." * any(
        frame.get(f"{column}_published", pd.Series()).notna().any() for column in columns
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + note


def summary(rmse: pd.DataFrame) -> pd.DataFrame:
    """Ours over published, across each data set's off-sensor cells."""
    rows = []
    for dataset, part in rmse.dropna(subset="off_sup_published").groupby("dataset", sort=False):
        ratios = np.concatenate([part[name] / part[f"{name}_published"] for name in OFF_SENSOR])
        mean = np.exp(np.log(ratios).mean())
        rows.append((dataset, mean, ratios.min(), ratios.max(), part.trajectories.min()))
    columns = ["dataset", "geometric_mean", "lowest", "highest", "test_trajectories"]
    return pd.DataFrame(rows, columns=columns)


def leads(default: pd.DataFrame, paper: pd.DataFrame) -> pd.DataFrame:
    """The default method's rows, and how many times lower its errors are than the paper's."""
    keys = [key for key in KEYS if key in default]
    both = default.join(paper.set_index(keys)[OFF_SENSOR].add_suffix("_paper"), on=keys)
    return both.assign(
        **{f"{name}_lead": both[f"{name}_paper"] / both[name] for name in OFF_SENSOR}
    )


def robustness(rows: pd.DataFrame) -> str:
    """Each variant's errors, and how many times lower they are than with no equation."""
    for name in OFF_SENSOR:
        clean = rows.query("variant == 'clean'").set_index("dataset")[f"plain_{name}"]
        plain = rows[f"plain_{name}"].fillna(rows.dataset.map(clean))
        rows = rows.assign(**{f"{name}_lead": plain / rows[name]})
    columns = [*OFF_SENSOR, *LEADS, "weight", "coverage", "coefficient_error"]
    return markdown(
        rows.drop(columns=["protocol", "sensor_ratio"]), [c for c in columns if c in rows]
    )


def _proved_slope(axes: int) -> float:
    """The paper's bound for Matérn-3/2: error ≲ n^(−s/(2s + d)), with s = 11/2."""
    return -5.5 / (11 + axes)


def slopes(counts: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (
            name,
            np.polyfit(np.log(p.sensors), np.log(p.off_sup), 1)[0],
            _proved_slope(p["axes"].iloc[0]),
        )
        for name, p in counts.groupby("dataset", sort=False)
        if len(p) > 1
    ]
    return pd.DataFrame(rows, columns=["dataset", "fitted_slope", "proved_slope"])


def _panels(frame: pd.DataFrame, figure: Figure) -> Iterator[tuple]:
    groups = frame.groupby("dataset", sort=False)
    figure.set_size_inches(4 * len(groups), 3.5)
    for panel, (name, part) in zip(
        figure.subplots(1, len(groups), squeeze=False)[0], groups, strict=True
    ):
        panel.set(title=_label(name), xscale="log", yscale="log")
        yield panel, part.sort_values("sensor_ratio")


def draw_rmse(rmse: pd.DataFrame, figure: Figure) -> None:
    for panel, part in _panels(rmse, figure):
        percent = 100 * part.sensor_ratio
        for name, colour in zip(OFF_SENSOR, ("C0", "C1"), strict=True):
            panel.plot(percent, part[name], "o-", color=colour, label=f"{_label(name)}, ours")
            theirs = part[f"{name}_published"]
            panel.plot(percent, theirs, "x--", color=colour, label=f"{_label(name)}, published")
        panel.set(xlabel="Sensors, % of the grid", ylabel="RMSE")
        panel.set_xticks(percent, [f"{each:g}" for each in percent])
        panel.set_xticks([], minor=True)


def draw_sensor_count(counts: pd.DataFrame, figure: Figure) -> None:
    for panel, part in _panels(counts, figure):
        bound = (part.sensors / part.sensors.iloc[0]) ** _proved_slope(part["axes"].iloc[0])
        panel.plot(part.sensors, part.off_sup, "o-", label="measured")
        panel.plot(
            part.sensors, part.off_sup.iloc[0] * bound, "k--", label="the paper's proved rate"
        )
        panel.set(xlabel="Sensors", ylabel="Off-sensor RMSE")


def draw_compared(rows: pd.DataFrame, figure: Figure) -> None:
    """A point for each method, as the geometric mean over its protocols and both subsets."""
    for panel, part in _panels(rows, figure):
        for method, each in part.groupby("method", sort=False):
            index = list(COMPARED).index(method)
            panel.plot(
                (each.train_seconds.fillna(0) + each.trajectories * each.seconds).mean(),
                np.exp(np.log(each[OFF_SENSOR].to_numpy()).mean()),
                "***osD^vPX<>"[index],
                color=f"C{index}",
                markersize=14 if index < 3 else 8,
                fillstyle="none" if each.undertrained.any() else "full",
                label=_label(method),
            )
        panel.set(xlabel="Seconds to train and rebuild the test set", ylabel="Off-sensor RMSE")
        panel.tick_params("x", which="minor", labelbottom=False)
        panel.set_xlim(*10.0 ** np.round(np.log10(panel.get_xlim()) + np.array([-0.5, 0.5])))
        panel.grid(alpha=0.3)
    figure.set_figheight(4.5)


FIGURES = {"rmse": draw_rmse, "sensor_count": draw_sensor_count, "compared": draw_compared}


def tables(frames: dict[str, pd.DataFrame]) -> Iterator[tuple[str, str]]:
    if (compared := frames.get("compared")) is not None:
        for name, part in compared.drop(columns="sensor_ratio").groupby("dataset"):
            rows = part.drop(columns="dataset")
            columns = ["method", *OFF_SENSOR, "train_seconds", "seconds"]
            yield f"compared_{name}", markdown(rows, columns)
            if "divergence" in rows and rows.divergence.notna().any():
                yield "compared_flow", markdown(rows, ["method", *FLOW])
    if (rmse := frames.get("rmse")) is not None:
        ratios = summary(rmse)
        yield "summary", markdown(ratios, ratios.columns[1:])
        yield "rmse", markdown(rmse, ["s_sup", "off_sup", "s_miss", "off_miss"])
        if "default" in frames:
            yield "default", markdown(leads(frames["default"], rmse), [*OFF_SENSOR, *LEADS])
        if "divergence" in rmse:
            yield "flow", markdown(rmse.dropna(subset="divergence"), FLOW)
    if (guided := frames.get("equation")) is not None:
        gains = {f"{name}_gain": guided[f"{name}_published"] / guided[name] for name in OFF_SENSOR}
        yield "equation", markdown(guided.assign(**gains), [*OFF_SENSOR, *gains])
    if "robustness" in frames:
        yield "robustness", robustness(frames["robustness"])
    if "sensor_count" in frames:
        yield (
            "slopes",
            markdown(slopes(frames["sensor_count"]), ["fitted_slope", "proved_slope"], 2),
        )
    for name, columns, digits in (
        ("ablation", ["pde", "full", "s_sup", "off_sup", "ssim"], 3),
        ("spatial", ["off_sup", "ssim", "pde"], 3),
        ("collocation", ["off_sup", "pde"], 3),
        ("off_grid", ["learned", "hermite", "linear", "cubic"], 4),
        ("coverage", ["coverage", "wide_over_narrow"], 3),
        ("compression", OFF_SENSOR, 4),
    ):
        if name in frames:
            yield name, markdown(frames[name], columns, digits)


def write_report(results: Path, docs: Path, profile: str) -> None:
    frames = {path.stem: load(results, path.stem, profile) for path in results.glob("*.csv")}
    frames["default"] = load(results, "rmse", profile, "default")
    frames["coverage"] = load(results, "coverage", profile, "default")
    frames["equation"] = load(results, "rmse", profile, "default+equation")
    frames["robustness"] = load(results, "robustness", profile, "default+equation")
    frames["compared"] = load_compared(results, profile)
    frames = {name: frame for name, frame in frames.items() if len(frame)}
    if not frames:
        raise SystemExit(
            f"{results} has no rows of profile {profile}; run experiments/run.py first."
        )
    made = dict(tables(frames))
    for page in (docs / "results.md", docs / "baselines.md"):
        text = re.sub(
            r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)",
            lambda found: f"{found[1]}{made.get(found[2], 'Not measured.')}\n{found[3]}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        page.write_text(text, encoding="utf-8")
    (docs / "figures").mkdir(exist_ok=True)
    shown = {name: frames.get(name, pd.DataFrame()) for name in FIGURES}
    if "rmse" in frames:
        shown["rmse"] = frames["rmse"].query(
            "protocol == 'random_drop_half' and off_sup_published > 0"
        )
    for name, draw in FIGURES.items():
        if len(shown[name]):
            figure = Figure(layout="constrained")
            draw(shown[name], figure)
            lines = {line.get_label(): line for panel in figure.axes for line in panel.lines}
            figure.legend(lines.values(), lines, loc="outside lower center", ncols=4)
            figure.savefig(docs / "figures" / f"{name}.png", dpi=100)


def main(_: list[str]) -> None:
    write_report(Path(flags.FLAGS.results_dir), Path(flags.FLAGS.docs_dir), flags.FLAGS.profile)


if __name__ == "__main__":
    flags.DEFINE_string("results_dir", str(HERE / "results"), "The tables to read.")
    flags.DEFINE_string("docs_dir", str(HERE.parent / "docs"), "The folder of the pages.")
    flags.DEFINE_string("profile", "cpu", "The profile whose rows are shown.")
    app.run(main)
