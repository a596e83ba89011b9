"""Live probes of a backend: real processes, on canaries, each with an unconfined control."""
