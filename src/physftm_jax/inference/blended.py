"""Rows that each read a weighted sum of the cores, as scattered and binned observations do."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from physftm_jax.basis.layouts import Blends
from physftm_jax.inference.learned import GridPrior, variances_at
from physftm_jax.inference.rows import ObservedRows, Room, bucket, pad, row_bucket
from physftm_jax.solve.covariance import Sites


def padded_sites(sites: Sites, size: int) -> Sites:
    return jax.tree.map(lambda leaf: pad(leaf, size, *leaf.shape[1:]), sites)


def term_variances(grid: GridPrior, sites: Sites, room: Room | None) -> np.ndarray:
    """Each term's prior variance, as [term, site]."""
    count = len(sites.channels)
    padded = padded_sites(sites, max(row_bucket(count), (room or Room()).rows))
    return np.asarray(variances_at(grid.covariance, padded))[:, :count]


@dataclass(frozen=True, eq=False)
class BlendedRows(ObservedRows):
    """Row i is at site i of `table`, and at `frames[i]` or else `steps[i]` in time, just beside it.

    `matrix` takes the cores, flat, to the rows. `variances` is [term, row].
    """

    table: Sites
    matrix: sparse.coo_array
    variances: np.ndarray
    steps: np.ndarray | None = None

    @property
    def _variances(self) -> np.ndarray:
        return self.variances

    @property
    def _noise(self) -> np.ndarray:
        return np.asarray(self.grid.covariance.noise)[self.table.channels] + self.table.errors

    def room(self, least: Room) -> Room:
        return super().room(least)._replace(taps=max(bucket(self.matrix.nnz, 2), least.taps))

    def _layout(self, room: Room) -> Blends:
        rows, (sites, frames) = self.matrix.row, np.divmod(self.matrix.col, len(self.rotation))
        rows, columns, weights = (
            np.pad(rows, (0, room.taps - len(rows)), "edge").astype(np.int32),
            pad(sites * room.columns + frames, room.taps).astype(np.int32),
            pad(self.matrix.data, room.taps).astype(self.variances.dtype),
        )
        return Blends(jnp.asarray(rows), jnp.asarray(columns), jnp.asarray(weights), room.rows)

    def _table(self, room: Room) -> Sites:
        return jax.device_put(padded_sites(self.table, room.rows))

    def _in_time(self, members: np.ndarray, room: Room) -> tuple[np.ndarray, Any]:
        if self.steps is None:
            return super()._in_time(members, room)
        return (self.steps[members] - self.steps[:, None]).astype(self.variances.dtype), None
