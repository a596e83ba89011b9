"""Chat services: proving that an event is theirs, reading it, and posting to them."""
