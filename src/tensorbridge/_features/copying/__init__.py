"""Writing into arrays that already exist."""
