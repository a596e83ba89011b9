"""The agent gateway: seven cumulative limits between a message and an external system.

`layers` holds the limits, and `pipeline` takes each tool call through them in order.
"""
