"""An equation as a flag names it or a model keeps it, with whichever coefficients are known."""

import dataclasses
import importlib
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from physftm_jax.errors import InputError
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.equations import EQUATIONS

Named = str | Equation | type[Equation]


@dataclass(frozen=True)
class Law:
    """`kind` is None for a user's equation in a loaded model: opening a model imports no code."""

    name: str
    coefficients: Mapping[str, float]
    kind: type[Equation] | None = field(default=None, compare=False, repr=False)

    @property
    def definition(self) -> type[Equation]:
        if kind := self.kind or EQUATIONS.get(self.name):
            return kind
        raise InputError(
            f"The model's equation is {self.name}, and a model may not import code by itself; "
            f"give --equation={self.name}, or --equation=none."
        )

    def unknown(self, directions: int, carried: bool = False) -> list[str]:
        """The coefficients in use that have no value."""
        names = self.definition.coefficient_names(directions, carried)
        if extra := [name for name in self.coefficients if name not in names]:
            raise InputError(
                f"Equation {self.name} has no coefficient {extra[0]} here; it takes "
                f"{', '.join(names) or 'none'}."
            )
        return [name for name in names if name not in self.coefficients]

    def complete(self, directions: int) -> Equation:
        """The equation, where nothing can estimate a coefficient."""
        if unknown := self.unknown(directions):
            raise InputError(
                f"Equation {self.name} needs a value of {', '.join(unknown)}; give --coefficients="
                f"{','.join(f'{each}=VALUE' for each in [*self.coefficients, *unknown])}."
            )
        return self.definition(**self.coefficients)


def make_law(equation: Named, coefficients: Mapping[str, float] | None = None) -> Law:
    """From a built-in name, `module:object`, or the object. `coefficients` replace its own."""
    found: Any = _find(equation) if isinstance(equation, str) else equation
    kind = type(found) if isinstance(found, Equation) else found
    if not (isinstance(kind, type) and issubclass(kind, Equation) and kind is not Equation):
        raise InputError(f"{equation} is no equation; make it a subclass of physftm_jax.Equation.")
    own = {f.name: getattr(found, f.name, None) for f in dataclasses.fields(kind)}  # type: ignore[arg-type]
    given = {name: value for name, value in own.items() if value is not None}
    given |= coefficients or {}
    for name, value in given.items():
        number = np.asarray(value).item() if getattr(value, "shape", None) == () else value
        if not (isinstance(number, Real) and math.isfinite(number)):
            raise InputError(f"The coefficient {name} is {value}; give a finite number.")
    law = Law(kind.name, {name: float(value) for name, value in given.items()}, kind)
    unknown = dict.fromkeys(law.unknown(3), 1.0)
    with checking(law):
        lowest = min(map(float, kind(**law.coefficients, **unknown).diffusivities()), default=0)
    if lowest < 0:
        raise InputError(f"Equation {law.name} has a negative diffusivity; change --coefficients.")
    return law


@contextmanager
def checking(law: Law) -> Iterator[None]:
    """Reports a slip in a user's equation as bad input."""
    try:
        yield
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise InputError(
            f"Equation {law.name} fails ({type(error).__name__}: {error}); `diffusivities` and "
            "`source` must each return a list, with one entry for each evolving channel."
        ) from error


def _find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        if name not in EQUATIONS:
            raise InputError(
                f"Equation {name!r} is unknown; use one of {', '.join(EQUATIONS)}, or "
                "module:object for your own."
            )
        return EQUATIONS[name]
    # A console script, unlike `python`, does not look in the working folder.
    place = len(sys.path)
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), attribute)
    except (ImportError, AttributeError, SyntaxError, TypeError) as error:
        raise InputError(
            f"Equation {name} cannot be imported ({error}); give module:object, with the module in "
            "the working folder or on PYTHONPATH."
        ) from error
    finally:
        sys.path.pop(place)


def coefficients_of(equation: Equation) -> dict[str, float]:
    return {name: float(value) for name, value in vars(equation).items() if value is not None}
