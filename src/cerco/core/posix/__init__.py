"""What the backends of Linux and macOS share."""
