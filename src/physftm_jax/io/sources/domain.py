"""The domain: the cells or points at which a field exists."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from physftm_jax.basis.axes import Axis
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.land import find_domain
from physftm_jax.io.sources.static_fields import read_static_field, sample_static_field


@dataclass(frozen=True, eq=False)
class DomainMask:
    """What the input and `--mask` say of the domain.

    Attributes:
        field: nonzero inside, or None for no restriction.
        is_explicit: whether `--mask` gave it. It then replaces a model's domain, and nothing beyond
            its extent is inside. A mask that was found in the data only restricts a model's domain.
        infers_land: whether cells that are never observed may still be taken as land.
    """

    field: xr.DataArray | None = None
    is_explicit: bool = False
    infers_land: bool = False

    def _combine(
        self, values: np.ndarray | None, model_domain: np.ndarray | None
    ) -> np.ndarray | None:
        if values is None:
            return None if self.is_explicit else model_domain
        is_inside = values != 0
        return is_inside if self.is_explicit or model_domain is None else is_inside & model_domain

    def read_on_grid(
        self, grid: xr.Dataset, dims: Sequence[str], model_domain: np.ndarray | None = None
    ) -> np.ndarray | None:
        """Return the domain on the axes `dims` of `grid`, or None if that is all of them."""
        values = None
        if self.field is not None:
            values = read_static_field(self.field, grid, dims, 0, None if self.is_explicit else 1)
        return self._combine(values, model_domain)

    def sample(
        self,
        axes: Sequence[Axis],
        positions: Sequence[np.ndarray],
        model_domain: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return whether each axis's `positions`, which broadcast, are in the domain."""
        values = None
        if self.field is not None:
            values = sample_static_field(self.field, axes, positions, 0 if self.is_explicit else 1)
        is_inside = self._combine(values, model_domain)
        return np.ones((), bool) if is_inside is None else is_inside

    def exclude_land(
        self, source: GriddedSource, value_counts: np.ndarray, frame_count: int
    ) -> tuple["DomainMask", str]:
        """Return the mask without the land that never-observed cells imply, and a note on them.

        `value_counts` [*space] are the values of all channels, in `frame_count` observed frames.
        """
        if not self.infers_land:
            return self, ""
        inside = self.read_on_grid(source.dataset, source.axis_names)
        attrs = source.dataset.variables[source.variables[0]].attrs
        is_marine = "sea_water" in (name := str(attrs.get("standard_name"))) or name.startswith(
            "sea_"
        )
        domain = find_domain(value_counts / len(source.variables), frame_count, is_marine)
        is_unobserved = (value_counts == 0) & (True if inside is None else inside)
        land_count = 0 if domain is None else int((is_unobserved & ~domain).sum())
        notes = []
        if land_count:
            notes.append(
                f"{land_count:,} cells that are never observed are taken as land; "
                "--mask=none fills them."
            )
        if gap_count := int(is_unobserved.sum()) - land_count:
            notes.append(
                f"{gap_count:,} cells that are never observed are taken as gaps to fill; give "
                "--mask if some are land."
            )
        if domain is None:
            return DomainMask(self.field), " ".join(notes)
        field = source.make_static_field(domain if inside is None else domain & inside)
        return DomainMask(field), " ".join(notes)
