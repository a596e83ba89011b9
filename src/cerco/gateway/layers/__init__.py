"""The seven limits, a module each. None relies on an earlier one having checked."""
