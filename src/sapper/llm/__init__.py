"""Prompt-injection audits of chat models."""
