"""Cerco behind the sandbox interfaces of agent frameworks. Each module needs its own extra.

They use only the public API. Except where the caller brings a sandbox, each starts a disposable
one, whose workspace is empty unless a folder is named: the folder that a harness runs in usually
holds its answers.
"""
