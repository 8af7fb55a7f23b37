"""Notes and progress bars on standard output, which leaves standard error to errors."""

import sys

from tqdm import tqdm

from physftm_jax.api.reporting import Reporter


def _silent() -> bool:
    import jax

    return jax.process_index() > 0


class ProgressBars(Reporter):
    """One bar for each stage. In a log file it redraws every ten seconds. Only process 0 draws."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def note(self, text: str) -> None:
        if not _silent():
            tqdm.write(text, sys.stdout)
            sys.stdout.flush()

    def advance(self, stage: str, done: int, total: int, **figures: float) -> None:
        if _silent():
            return
        if self._bar is None or self._bar.desc != stage:
            self.close()
            pause = 0.2 if sys.stdout.isatty() else 10
            self._bar = tqdm(
                desc=stage, total=total, initial=done, file=sys.stdout, mininterval=pause
            )
        self._bar.set_postfix(figures, refresh=False)
        self._bar.update(done - self._bar.n)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
