"""Conversations: from messages and tools to a prompt, and from the reply's text to a message.

`LLM.chat` and the server share all of it. Start at `prompter`.
"""
