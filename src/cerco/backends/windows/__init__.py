"""The native Windows backends: `token`, `account` and `appcontainer`.

Compiling works on any system. Only `win32` and the modules that launch need Windows.
"""
