"""The ways of enforcing a perimeter. Each is a pure compiler and a thin launcher."""
