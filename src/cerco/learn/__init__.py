"""From refusals to reports, suggested rules, and edits to a policy."""
