"""One small module per sender: how to verify its requests, and what they say."""
