"""All that must be right for a sandbox to hold on Linux.

Of the rest of Cerco it imports only `errors`, and `windows_host` for Windows.
`docs/architecture.md` says where to start reading.
"""
