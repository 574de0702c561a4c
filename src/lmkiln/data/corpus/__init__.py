"""Find a source's files, and store its documents as a corpus."""
