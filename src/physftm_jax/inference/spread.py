"""Error bars: an approximate posterior variance.

    variance(x, t) = a · space(x, nearest observed frame) + b · time(t) · (prior(x) − space)

`space` conditions on a few neighbours, and `time` is the share of a fully observed field's variance
that is left between its frames. `calibration.py` sets a and b.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from physftm_jax.caching import cached_property
from physftm_jax.inference import holdouts
from physftm_jax.inference.bins import node_bins
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.scatter import labels
from physftm_jax.solve import local
from physftm_jax.solve.neighbours import nearest

Z95 = 1.959964
_LARGE = 2**21
# Hidden observations cannot tell an error of less than this share of their noise's variance.
_DISCERNIBLE = 0.025


def rescaled(variances: np.ndarray, scales: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Calibrated variances, which shrink no further than the calibration could check."""
    return np.maximum(scales * variances, np.minimum(variances, _DISCERNIBLE * noise))


@dataclass(frozen=True, eq=False)
class Spread:
    """The error bars of a window. `seen` is [node, channel, frame] for the observed `times`.

    `scales` [3, channel] are a at sites that are never observed, a at the others, and b.
    """

    grid: GridPrior
    seen: np.ndarray
    times: np.ndarray
    lined_up: bool
    scales: np.ndarray | None = None

    def __call__(self, times: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """The standard deviation [node, channel, time] at these flat nodes, without the noise."""
        space, time = self.parts(times, nodes)
        if self.scales is not None:
            scales = np.where(self.seen[nodes].any(-1), self.scales[1], self.scales[0])[..., None]
            space = rescaled(space, scales, np.asarray(self.grid.covariance.noise)[:, None])
            time *= self.scales[2, :, None]
        return np.sqrt(space + time)

    def parts(
        self, times: np.ndarray, nodes: np.ndarray, needed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The two uncalibrated variances, which are only right where `needed` [node, time] says."""
        model, channels = self.grid.model, self.seen.shape[1]
        weights = self.grid.variances.mean(1) / self.grid.variances.mean(1).sum()
        among = model.in_time(self.times, self.times, self.lined_up)
        mixed = np.tensordot(weights, among, 1)
        cross = np.tensordot(weights, model.in_time(times, self.times, self.lined_up), 1)
        own = np.array(
            [weights @ model.in_time(t, t, self.lined_up)[:, 0, 0] for t in times[:, None]]
        )
        jitter = 1e-11 * np.trace(mixed) * np.eye(len(mixed))
        left = np.maximum(own - (cross * np.linalg.solve(mixed + jitter, cross.T).T).sum(1), 0)

        if holdouts.is_fixed(self.seen):
            space = self._fixed(nodes)[..., None] * own
        else:
            closest = np.abs(times[:, None] - self.times).argmin(1)
            space = np.zeros((len(nodes), channels, len(times)), np.float32)
            finder = _Finder(self.grid, self.seen, nodes)
            time = jnp.asarray(np.pad(among, [(0, 0)] + [(0, -len(mixed) % 32)] * 2))
            for frame in np.unique(closest):
                columns = np.flatnonzero(closest == frame)
                rows = (
                    np.arange(len(nodes))
                    if needed is None
                    else np.flatnonzero(needed[:, columns].any(1))
                )
                if rows.size:
                    firsts, kinds = self._alike(frame, nodes[rows])
                    graph = local.Graph(*finder.around(frame, rows[firsts]), time)
                    found = local.local_variances(
                        self.grid.covariance, self.grid.sites, graph, channels
                    )
                    space[rows[:, None], :, columns] = found[kinds, None]
        prior = self.grid.variances.sum(0).reshape(-1, channels, 1)[nodes]
        between = left * np.maximum(prior - space / own, 0)
        return space.astype(prior.dtype), between.astype(prior.dtype)

    @cached_property
    def _boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's box of two nodes a side, and that split by the size of the prior variance."""
        boxes = node_bins(self.grid, [2] * len(self.grid.coordinates))
        prior = self.grid.variances.sum(0).reshape(len(boxes), -1).sum(1)
        return boxes, labels(np.c_[boxes, np.round(3 * np.log(prior / prior.max() + 1e-9))])

    def _alike(self, frame: int, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the nodes whose variance is worked out, and which of these each node takes.

        In a large window, a box's nodes share one where it changes slowly: they are observed alike
        in the frame and those beside it, and are not at the edge of a gap.
        """
        if self.seen.size <= _LARGE:
            return np.arange(len(nodes)), np.arange(len(nodes))
        (boxes, kinds), shape = self._boxes, [-(-len(x) // 2) for x in self.grid.coordinates]
        sizes, apart = np.bincount(boxes), np.zeros(boxes.max() + 1, bool)
        for each in range(max(frame - 1, 0), min(frame + 2, self.seen.shape[-1])):
            for seen in self.seen[..., each].T:
                counts = np.bincount(boxes[seen], minlength=len(sizes))
                some = counts > 0
                if each == frame:
                    some = ndimage.maximum_filter(some.reshape(shape), 3, mode="wrap").ravel()
                apart |= some & (counts < sizes)
        keys = np.where(apart[boxes[nodes]], -1 - nodes, kinds[nodes])
        return np.unique(keys, return_index=True, return_inverse=True)[1:]

    def _fixed(self, nodes: np.ndarray) -> np.ndarray:
        channels = self.seen.shape[1]
        near = near_sites(self.grid, self.seen[..., 0], nodes, max(24 // channels, 6))
        graph = local.Graph(np.c_[near, self.grid.sites_at(nodes)], None, None)
        return local.local_variances(self.grid.covariance, self.grid.sites, graph, channels)


def near_sites(grid: GridPrior, seen: np.ndarray, nodes: np.ndarray, count: int) -> np.ndarray:
    """The `count` nearest observed sites of each channel of `seen` [node, channel]."""
    parts = []
    for channel, mask in enumerate(seen.T):
        observed = np.flatnonzero(mask)
        found = nearest(grid.points[observed], grid.points[nodes], count, grid.periods)
        parts.append(np.append(observed * seen.shape[1] + channel, -1)[found])
    return np.concatenate(parts, 1, dtype=np.int32)


@dataclass(frozen=True, eq=False)
class _Finder:
    """Neighbours for gaps that change: in the frame, in those beside it, and at the same site."""

    grid: GridPrior
    seen: np.ndarray
    nodes: np.ndarray

    def around(self, frame: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sites and frames of each node's neighbours, and last of the node itself."""
        nodes, (_, channels, count) = self.nodes[rows], self.seen.shape
        own, history = self.grid.sites_at(nodes), self.seen[nodes]
        parts = [
            (near_sites(self.grid, self.seen[..., frame], nodes, max(11 // channels, 4)), frame)
        ]
        for step, limit in ((-1, -1), (1, count)):
            side = np.arange(frame + step, limit, step)[:16]
            beside = self.seen[..., side[:1]].sum(-1) > 0
            parts.append((near_sites(self.grid, beside, nodes, 2), (frame + step) % count))
            # The site's own nearest observation beyond that frame.
            later = np.concatenate([np.zeros((*own.shape, 1), bool), history[..., side[1:]]], -1)
            parts.append(
                (np.where(later.any(-1), own, -1), (frame + step * (1 + later.argmax(-1))) % count)
            )
        parts.append((own, frame))
        frames = [np.broadcast_to(when, where.shape) for where, when in parts]
        sites = np.concatenate([where for where, _ in parts], 1)
        return sites, np.concatenate(frames, 1, dtype=np.int16)
