"""Conversations: reading their messages, and rendering them with a chat template into text with and without loss."""
