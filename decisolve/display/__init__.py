"""How every result prints, shows in a notebook, and becomes a pandas or xarray table."""
