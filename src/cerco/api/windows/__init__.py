"""A command's streams and Ctrl-C on Windows, where only a socket can be waited for."""
