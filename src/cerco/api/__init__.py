"""The public `Sandbox`: picks a backend, wires the parts below it, and owns their lifetime."""
