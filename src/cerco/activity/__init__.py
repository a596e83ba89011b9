"""What happened during a run: denials and reports."""
