"""Rebuild physical fields in space and time from a few sensors.

The public names are listed in `__init__.pyi`. Each is imported on first use, so the numerics work
where xarray or netCDF4 is not installed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
