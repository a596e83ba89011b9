"""The macOS backend: a Seatbelt profile, and a supervisor that starts each command under it."""
