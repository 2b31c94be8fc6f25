"""`LLM` and what it is made of: options, requests, streams and ranks."""
