"""Configs inside something else: source code, logs, manifests and command lines."""
