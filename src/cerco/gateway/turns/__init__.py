"""A turn: a message, the model's steps, and the reply."""
