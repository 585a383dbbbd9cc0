"""What the Responses and the Messages API share. Both are answered as a chat completion."""
