"""Who is calling: bearer tokens and OIDC."""
