"""Host synchronization: the policy, waiting, fetching, watching and the report."""
