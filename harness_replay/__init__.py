"""Durable journals of AI-agent sessions."""
