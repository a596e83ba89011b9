"""Requests for more access, and a person's decisions on them."""
