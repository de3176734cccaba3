"""Runs on other processes: on this machine, on any `Executor`, or on a Dask cluster."""
