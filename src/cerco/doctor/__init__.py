"""Finding out what each backend enforces on this machine, and what would fix the rest."""
