"""The ways in: the HTTP API, webhooks, MCP and the console."""
