"""What every audit shares: outcomes, rates, gates, the run folder, resume and progress."""
