"""How far a stage of training has come."""

from typing import Any, NamedTuple


class Progress(NamedTuple):
    """A stage after `epoch` epochs, and the parameters that have had the lowest error so far."""

    epoch: Any
    state: Any
    best: Any
    best_epoch: Any
    best_error: Any
