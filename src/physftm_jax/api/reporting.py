"""How long calls say what they are doing."""

import logging

_LOGGER = logging.getLogger("physftm_jax")


class Reporter:
    """Receives notes and progress. This one logs the notes at INFO level and shows no progress."""

    def note(self, text: str) -> None:
        _LOGGER.info(text)

    def advance(self, stage: str, done: int, total: int, **figures: float) -> None:
        """`done` of the `total` units of this stage are finished."""


QUIET = Reporter()
