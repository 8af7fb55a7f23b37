"""Files, xarray objects and plots."""
