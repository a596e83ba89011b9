"""The `wsl` backend: the Linux sandbox in a WSL2 distribution, driven from Windows.

The half that runs in the distribution is `cerco.api.wsl_guest`.
"""
