"""Compare a run of the regression benchmark with a stored run."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

NOMINAL_COVERAGE = 0.95
# How much further from NOMINAL_COVERAGE the coverage may move, in either direction.
COVERAGE_TOLERANCE = 0.01
# The fraction of all cores that other processes may use during a case whose times are compared.
MAX_BACKGROUND_LOAD = 0.1


class Tolerance(NamedTuple):
    """A value may rise to (1 + relative) · baseline + absolute."""

    relative: float
    absolute: float = 0.0


TOLERANCES = {
    "rmse": Tolerance(0.03),
    "seconds": Tolerance(0.25, 0.05),
    "compilation_count": Tolerance(0.1, 2),
    "peak_megabytes": Tolerance(0.25, 50),
}
# Limits on the geometric mean of value / baseline, which catch a small loss in many steps. The
# mean of fewer than MIN_STEP_COUNT_FOR_MEAN steps is too noisy for these limits.
MAX_MEAN_RATIOS = {"rmse": 1.01, "seconds": 1.1}
MIN_STEP_COUNT_FOR_MEAN = 8

# The entries of a case's environment that must equal the baseline's for a metric to be compared.
_REQUIRED_ENVIRONMENT = {
    "seconds": ("processor", "core_count", "devices"),
    "compilation_count": ("devices", "jax"),
    "peak_megabytes": ("core_count", "devices"),
}

CaseRecord = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """`exclusion_reason` says why `value` is not comparable with `baseline`, if it is not."""

    case_name: str
    step_name: str
    metric: str
    value: float
    baseline: float | None
    is_loss: bool = False
    exclusion_reason: str | None = None


def is_within_tolerance(metric: str, value: float, baseline: float) -> bool:
    """NaN is never within tolerance."""
    if metric == "coverage":
        return (
            abs(value - NOMINAL_COVERAGE) <= abs(baseline - NOMINAL_COVERAGE) + COVERAGE_TOLERANCE
        )
    tolerance = TOLERANCES[metric]
    return value <= (1 + tolerance.relative) * baseline + tolerance.absolute


def _find_exclusion_reason(metric: str, record: CaseRecord, baseline: CaseRecord) -> str | None:
    for key in _REQUIRED_ENVIRONMENT.get(metric, ()):
        if record["environment"][key] != baseline["environment"][key]:
            return f"{key} differs from the baseline's"
    for label, case_record in (("this run", record), ("the baseline", baseline)):
        if metric == "seconds" and case_record["background_load"] > MAX_BACKGROUND_LOAD:
            return f"other processes used over {MAX_BACKGROUND_LOAD:.0%} of the cores in {label}"
    return None


def _flatten_metrics(record: CaseRecord) -> dict[tuple[str, str], float]:
    return {
        (step_name, metric): value
        for step_name, metrics in record["steps"].items()
        for metric, value in metrics.items()
    }


def compare_case(case_name: str, record: CaseRecord, baseline: CaseRecord) -> Iterator[Comparison]:
    """Compare every metric. One that only `baseline` has counts as NaN, and so as a loss."""
    values, baseline_values = _flatten_metrics(record), _flatten_metrics(baseline)
    for key in values | baseline_values:
        value, baseline_value = values.get(key, math.nan), baseline_values.get(key)
        if baseline_value is None:
            reason, is_loss = "the baseline has no value", math.isnan(value)
        else:
            reason = _find_exclusion_reason(key[1], record, baseline)
            is_loss = reason is None and not is_within_tolerance(key[1], value, baseline_value)
        yield Comparison(case_name, *key, value, baseline_value, is_loss, reason)


def compare_runs(
    records: dict[str, CaseRecord], baseline_records: dict[str, CaseRecord]
) -> list[Comparison]:
    """Compare each case in `records`, and then the geometric means over their steps."""
    comparisons = [
        comparison
        for name, record in records.items()
        for comparison in compare_case(name, record, baseline_records.get(name, {"steps": {}}))
    ]
    for metric, max_ratio in MAX_MEAN_RATIOS.items():
        ratios = [
            row.value / row.baseline
            for row in comparisons
            if row.metric == metric and not row.exclusion_reason and row.baseline and row.value > 0
        ]
        if len(ratios) >= MIN_STEP_COUNT_FOR_MEAN:
            mean = statistics.geometric_mean(ratios)
            comparisons.append(Comparison("all", "mean ratio", metric, mean, 1.0, mean > max_ratio))
    return comparisons
