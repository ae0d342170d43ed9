"""Run folders in, pages and summaries out."""
