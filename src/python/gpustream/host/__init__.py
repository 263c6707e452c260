"""Sharing a GPU between processes: the ledger of tenants, and the launcher that makes one."""
