"""All that must be right for a sandbox to hold on Linux. It imports nothing else of Cerco's
but the errors. `docs/architecture.md` says where to start reading.
"""
