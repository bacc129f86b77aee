"""The PJRT client, programs, caches, transfers and metrics. Private to the package."""
