"""What an operator does to a data folder from the command line."""
