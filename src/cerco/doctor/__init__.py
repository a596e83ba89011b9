"""Proving on this machine, with canaries and real processes, what each backend enforces."""
