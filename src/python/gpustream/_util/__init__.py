"""Helpers that know nothing of configs, graphs or GPUs."""
