"""Evasion audits of image classifiers."""
