"""Defenses against prompt injection: fine-tuning, and changes to the prompt."""
