"""Choosing the chunk shape of an output variable."""

import math

from physftm_jax.io.writers.schema import OutputVariable

_MAX_CHUNK_BYTES = 2**22
# A chunk of several frames is rewritten by each region that overlaps it, so it is kept smaller.
_MAX_MULTI_FRAME_BYTES = 2**20


def choose_chunks(variable: OutputVariable, streamed_dims: tuple[str, ...]) -> tuple[int, ...]:
    """Return a chunk shape: tiles of a large frame, or small frames along `streamed_dims[0]`."""
    from dask.array.core import normalize_chunks  # Slow to import.

    frame = {dim: size for dim, size in variable.sizes.items() if dim not in streamed_dims}
    tiles = normalize_chunks("auto", (*frame.values(),), _MAX_CHUNK_BYTES, variable.dtype)
    chunks = {dim: lengths[0] for dim, lengths in zip(frame, tiles, strict=True)}
    frame_count = _MAX_MULTI_FRAME_BYTES // (math.prod(chunks.values()) * variable.dtype.itemsize)
    chunks |= dict.fromkeys(streamed_dims[:1], max(frame_count, 1))
    return tuple(min(chunks.get(dim, 1), size) for dim, size in variable.sizes.items())
