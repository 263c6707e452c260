"""Sharing a GPU between processes: the ledger of tenants, and the jobs of `gpustream run`."""
