"""Named sandboxes. A keeper process owns each one, and `cerco exec` asks it to run a command."""
