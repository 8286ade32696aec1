"""What is on the wire: routes, request bodies, stream framing and replies. It knows no engine."""
