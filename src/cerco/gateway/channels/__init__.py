"""Chat services: proving that a webhook is theirs, reading it, and wording the reply."""
