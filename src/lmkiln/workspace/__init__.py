"""A workspace's files and locks, and the calls to DVC."""
