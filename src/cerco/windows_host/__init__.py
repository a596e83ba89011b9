"""What Windows needs in place of the POSIX calls that the rest of Cerco is written in."""
