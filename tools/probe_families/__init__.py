"""Writes the table of model families by running transformers. See `probe.py`."""
