"""The studies. Each yields the rows of its table, with the run and the measurement behind each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from physftm_jax import InputError, LearnedModel
from physftm_jax.evaluation.protocols import off_grid_times, support_frames
from physftm_jax.io.serialization import AnyModel
from robustness import score_variant
from runs import GUIDED, Run
from scoring import score, score_interpolants, score_intervals
from sources import Simulated, Source

ABLATIONS: dict[str, dict[str, Any]] = {
    "complete": {},
    "without_physics": {"pde_weight": 0},
    "without_rkhs": {"rkhs_weight": 0},
    "solve_only": {"updates": "solve_only"},
    "gradient_only": {"updates": "gradient_only"},
}
PLACEMENTS: dict[str, dict[str, Any]] = {
    "without_physics": ABLATIONS["without_physics"],
    **{place: {"collocation": place} for place in ("sensors", "off_sensor", "anywhere")},
}


class Row(NamedTuple):
    key: dict[str, Any]
    run: Run
    measure: Callable[[AnyModel], dict[str, float]]


@dataclass(frozen=True)
class Plan:
    """`run(**changes)` is the data set's run, with these settings changed.

    `peer(name)` is that of a compared method.
    """

    source: Source
    run: Callable[..., Run]
    peer: Callable[[str], Run]
    protocols: Sequence[str]
    ratios: Sequence[float]
    variants: Sequence[str]

    def variant(self, **changes: Any) -> Run:
        """A spatial stage alone on the ablations' budget, or the main run if that has the same."""
        run = self.run(**self.source.profile.ablation | changes)
        return run if run is self.run() else self.run(**vars(run.settings) | {"temporal_epochs": 0})

    def need_equation(self) -> None:
        if not isinstance(self.source, Simulated):
            raise InputError(f"This study needs a simulated data set, and not {self.source.name}.")

    def score(
        self, protocol: str | None, ratio: float, model: AnyModel, **options: Any
    ) -> dict[str, float]:
        """Without a protocol, every frame has its sensors."""
        if self.run().guided:
            self.need_equation()
        record = self.source.record("fine" if self.run().guided else "test")
        shape = record.trajectory_count, len(record.times)
        if protocol is None:
            supports = np.ones(shape, bool)
        else:
            supports = support_frames(protocol, shape[1], ratio, "test", shape[0])
        figures = score(model, record, self.source.sensors("test", ratio), supports, **options)
        return {name: value for name, value in figures.items() if protocol or "miss" not in name}


def rmse(plan: Plan) -> Iterator[Row]:
    """Reconstruction under each missing-frame protocol and sensor ratio."""
    for protocol in plan.protocols:
        for ratio in plan.ratios:
            key = {"protocol": protocol, "sensor_ratio": ratio}
            yield Row(key, plan.run(), partial(plan.score, protocol, ratio))


def _variants(variants: dict[str, dict[str, Any]], plan: Plan) -> Iterator[Row]:
    """Each variant with sensors on every frame."""
    plan.need_equation()
    for name, changes in variants.items():
        for ratio in plan.ratios:
            measure = partial(plan.score, None, ratio, structure=True)
            yield Row({"variant": name, "sensor_ratio": ratio}, plan.variant(**changes), measure)


def spatial(plan: Plan) -> Iterator[Row]:
    """Models of space alone, with sensors on every frame. All get one residual, on the grid."""
    plan.need_equation()
    if (simulator := plan.source.simulator).boundary != "periodic":
        raise InputError(f"This study needs a periodic data set, and not {plan.source.name}.")
    runs = {name: plan.peer(name) for name in ("linear", "cubic", "siren", "mlp_ftm", "mlp_ftm_cg")}
    runs |= {"ftm_rkhs": plan.variant(**ABLATIONS["without_physics"]), "physftm": plan.variant()}
    for name, run in runs.items():
        for ratio in plan.ratios:
            measure = partial(plan.score, None, ratio, structure=True, simulator=simulator)
            yield Row({"variant": name, "sensor_ratio": ratio}, run, measure)


def off_grid(plan: Plan) -> Iterator[Row]:
    """Times between the training frames, against a truth simulated at those times."""
    plan.need_equation()

    def measure(ratio: float, model: AnyModel) -> dict[str, float]:
        _, support = off_grid_times(model.frame_times)
        masks = plan.source.sensors("test", ratio)
        return score_interpolants(model, plan.source.record("off_grid"), masks, support)

    for ratio in plan.ratios:
        yield Row({"sensor_ratio": ratio}, plan.run(), partial(measure, ratio))


def sensor_count(plan: Plan) -> Iterator[Row]:
    """Error against the number of sensors, which are on every frame."""

    def measure(ratio: float, model: AnyModel) -> dict[str, float]:
        count = np.mean([mask.sum() for mask in plan.source.sensors("test", ratio)])
        return {"sensors": float(count), "axes": len(model.axes)} | plan.score(None, ratio, model)

    for ratio in plan.ratios:
        yield Row({"sensor_ratio": ratio}, plan.run(), partial(measure, ratio))


def compression(plan: Plan) -> Iterator[Row]:
    """Training on time components beside training on the frames themselves."""
    # The plain computation is slow, so both stop early.
    short = {"epochs": min(plan.run().settings.epochs, 60), "temporal_epochs": 0}
    for name, changes in (("compressed", short), ("plain", short | {"compression": 0})):
        for ratio in plan.ratios:
            measure = partial(plan.score, plan.protocols[0], ratio)
            yield Row({"variant": name, "sensor_ratio": ratio}, plan.run(**changes), measure)


def coverage(plan: Plan) -> Iterator[Row]:
    """How often the 95% intervals hold the hidden truth."""

    def measure(protocol: str, ratio: float, model: LearnedModel) -> dict[str, float]:
        record = plan.source.record("test")
        supports = support_frames(
            protocol, len(record.times), ratio, "test", min(record.trajectory_count, 3)
        )
        return score_intervals(model, record, plan.source.sensors("test", ratio), supports)

    for protocol in plan.protocols:
        for ratio in plan.ratios:
            key = {"protocol": protocol, "sensor_ratio": ratio}
            yield Row(key, plan.run(), partial(measure, protocol, ratio))


def robustness(plan: Plan) -> Iterator[Row]:
    """The equation's gain when it, or the data, are not as they should be."""
    plan.need_equation()
    for variant in plan.variants:
        for protocol in plan.protocols:
            for ratio in plan.ratios:
                key = {"variant": variant, "protocol": protocol, "sensor_ratio": ratio}
                yield Row(key, plan.run(), partial(score_variant, plan.source, *key.values()))


METHODS_OF = dict.fromkeys(
    ["ablation", "collocation", "spatial", "off_grid", "compression"], ("paper",)
)
METHODS_OF |= {"coverage": ("default",), "robustness": (GUIDED,)}

STUDIES: dict[str, Callable[[Plan], Iterator[Row]]] = {
    "rmse": rmse,
    "ablation": partial(_variants, ABLATIONS),
    "collocation": partial(_variants, PLACEMENTS),
    "spatial": spatial,
    "off_grid": off_grid,
    "sensor_count": sensor_count,
    "compression": compression,
    "coverage": coverage,
    "robustness": robustness,
}
