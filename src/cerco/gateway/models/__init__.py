"""Talking to models. What they answer is a proposal, never an authorisation."""
