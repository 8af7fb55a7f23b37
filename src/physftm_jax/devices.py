"""Sharing trajectories among devices and processes.

Trajectory i belongs to process i mod the count of processes, and that process alone reads it.
Processes talk only through `gather` and through jitted steps on `mesh()`, so each must make the
same calls in the same order. With one process and one device, everything here is a plain call.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from physftm_jax.errors import PhysFTMError
from physftm_jax.messages import decode_message, encode_message

T = TypeVar("T")

# Messages are sent in chunks of a power of two bytes in this range, so that few sizes are compiled.
_CHUNK_SIZE_RANGE = 2**12, 2**24
# The devices of a thread that works by itself.
_ALONE: ContextVar[Sequence[Any]] = ContextVar("alone", default=())
# Set by a signal handler. All processes then stop at their next `gather`.
STOP = threading.Event()


def processes() -> int:
    return 1 if _ALONE.get() else jax.process_count()


def process() -> int:
    return 0 if _ALONE.get() else jax.process_index()


def owns(trajectory: int) -> bool:
    return trajectory % processes() == process()


def local_devices() -> Sequence[Any]:
    return _ALONE.get() or jax.local_devices()


@contextmanager
def alone(devices: Sequence[Any] = ()) -> Iterator[None]:
    """Work as if there were no other process, on these devices or on all of this one's."""
    token = _ALONE.set(devices or local_devices())
    try:
        yield
    finally:
        _ALONE.reset(token)


def mesh(devices: Sequence[Any] = ()) -> Mesh | None:
    """These devices, or all, along the axis `trajectory`. A single one needs no mesh."""
    devices = devices or _ALONE.get() or jax.devices()
    return Mesh(np.array(devices), ("trajectory",)) if len(devices) > 1 else None


def constrain(tree: T, mesh: Mesh | None, split: bool = False) -> T:
    """Within `jit`: whole on every device of the mesh, or `split` along the leading axis."""
    if mesh is None:
        return tree
    spec = PartitionSpec(mesh.axis_names) if split else PartitionSpec()
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))


def replicate(tree: T, mesh: Mesh | None) -> T:
    """Arrays that every process holds, on every device of the mesh."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(sharding, np.array(leaf)), tree
    )


def localise(tree: T, mesh: Mesh | None) -> T:
    """Replicated arrays, as ones that a process can use without the others."""
    return tree if mesh is None else jax.device_get(tree)


def gather(value: T) -> list[T]:
    """Each process's value. If one of them has failed instead, its error is raised in all.

    `value` may hold only the types that `physftm_jax.messages` encodes.
    """
    if processes() == 1:
        return [value]
    values, errors = zip(*_exchange((value, STOP.is_set() and KeyboardInterrupt())), strict=True)
    for error in filter(None, errors):
        raise _mark_broadcast(error)
    return list(values)


def _exchange(message: Any) -> list[Any]:
    """Send `message` to all processes, and return the message of each."""
    data = np.frombuffer(encode_message(message), np.uint8)
    try:
        # A size takes two 32-bit words, since JAX has no 64-bit integers by default.
        sizes = process_allgather(np.array([data.size], np.uint64).view(np.uint32)).view(np.uint64)
        max_size = int(sizes.max())
        chunk_size = int(np.clip(2 ** (max_size - 1).bit_length(), *_CHUNK_SIZE_RANGE))
        data = np.pad(data, (0, -max_size % chunk_size + max_size - data.size))
        rows = np.hstack([process_allgather(chunk) for chunk in data.reshape(-1, chunk_size)])
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        problem = "Another process cannot be reached; see its log, and start all again."
        raise _mark_broadcast(PhysFTMError(problem)) from error
    try:
        return [decode_message(row.data) for row in rows]
    except ValueError as error:
        problem = (
            f"Another process sent an invalid message ({error}); run the same release of "
            "physftm_jax in all processes."
        )
        raise _mark_broadcast(PhysFTMError(problem)) from error


def _mark_broadcast(error: BaseException) -> BaseException:
    """Mark `error` as one that every process raises, so that `together` does not send it again."""
    vars(error)["is_broadcast"] = True
    return error


@contextmanager
def together() -> Iterator[None]:
    """A block that ends in every process or fails in every process, so that none waits forever."""
    try:
        yield
    except Exception as error:
        if processes() > 1 and "is_broadcast" not in vars(error):
            summary = PhysFTMError(f"Process {process()} failed with {error!r}.")
            _exchange((None, error if isinstance(error, PhysFTMError) else summary))
            _mark_broadcast(error)
        raise
    gather(None)


def merged(values: Sequence[T | None]) -> list[Any]:
    """At each position, the value of the process that has one there. The others give None."""
    columns = zip(*gather(values), strict=True)
    return [next((value for value in column if value is not None), None) for column in columns]


def held(items: Any) -> Iterator[tuple[int, Any]]:
    """This process's items of such a list, with their indices."""
    return ((index, item) for index, item in enumerate(items) if item is not None)


def on_owner(trajectory: int, function: Callable[[], T]) -> T:
    """Call the function in this trajectory's process alone, and give all the result."""
    value = None
    if owns(trajectory):
        with alone():
            value = function()
    return merged([value])[0]


def on_first(function: Callable[[], T]) -> T:
    return on_owner(0, function)


def feed_first(write: Callable[[Iterable[T]], object], items: Iterable[T]) -> None:
    """Process 0 writes the items, which all processes take part in making."""
    if process() == 0:
        write(items)
    deque(items, 0)
    gather(None)


def stream(function: Callable[[int], Iterable[T]], count: int) -> Iterator[T]:
    """The items of function(0), …, function(count − 1), in every process. None is no item.

    Each accelerator has a thread, which works through its trajectories at most one item ahead. The
    devices take turns, so trajectories of one item each come in order.
    """
    own = range(process(), count, processes())
    devices = local_devices()[: math.ceil(count / processes())]
    if not count or (processes() == 1 and len(devices) < 2):
        yield from chain.from_iterable(map(function, own))
        return
    x64 = jax.config.read("jax_enable_x64")

    def advance(device: Any, items: Iterator[T]) -> T | None:
        with alone([device]), jax.default_device(device), jax.enable_x64(x64):
            return next(items, None)

    lanes = [
        (device, chain.from_iterable(map(function, own[first :: len(devices)])))
        for first, device in enumerate(devices)
    ]
    # CPU devices share one pool of threads, on which LAPACK calls that overlap can wait forever.
    with ThreadPoolExecutor(1 if devices[0].platform == "cpu" else len(lanes)) as pool:
        turns = deque((lane, pool.submit(advance, *lane)) for lane in lanes)
        while turns:
            lane, pending = turns.popleft()
            item, following = pending.result(), pool.submit(advance, *lane)
            if items := [each for each in gather(item) if each is not None]:
                turns.append((lane, following))
                yield from items


def spread(function: Callable[[int], T], count: int) -> Iterator[T]:
    """function(0), …, function(count − 1) in order, each worked out on one of the devices."""
    return stream(lambda trajectory: [function(trajectory)], count)
