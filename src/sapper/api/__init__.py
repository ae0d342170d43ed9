"""The public functions: each runs a domain's audit, then writes its report."""
