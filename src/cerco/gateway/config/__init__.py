"""Reading and checking a data folder's configuration."""
