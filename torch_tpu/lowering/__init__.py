"""ATen to StableHLO. Pure: it knows of no device and no cache. Private to the package."""
