"""Joining the other processes of a job, when the flags ask for it."""

import re
import signal
from typing import Any

from physftm_jax.errors import InputError

FLAGS = ("coordinator", "processes", "process")


def join(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> None:
    """Start `jax.distributed`, unless no flag is given."""
    if (coordinator, processes, process) == (None, None, None):
        return
    options: dict[str, Any] = {"num_processes": processes, "process_id": process}
    if coordinator != "auto":
        address = re.fullmatch(r".+:(\d+)", coordinator or "")
        if not (address and 0 < int(address[1]) < 2**16) or process not in range(processes or 0):
            raise InputError(
                "Several processes need --coordinator=HOST:PORT, --processes=N and a --process "
                "from 0 to N-1; give all three, or --coordinator=auto under Slurm or on a TPU pod."
            )
        options |= dict.fromkeys(("coordinator_address", "coordinator_bind_address"), coordinator)
        options["cluster_detection_method"] = "deactivate"

    import jax

    from physftm_jax import devices

    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"The processes cannot be joined ({error}); check --coordinator, --processes and "
            "--process."
        ) from error
    # The first exchange opens the connections with a short timeout, so it must not be delayed.
    devices.gather(None)
    # Raising at once could interrupt an exchange, and leave the other processes blocked.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: devices.STOP.set())
