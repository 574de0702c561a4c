"""What a run optimizes: one file for each loss, behind the protocol in `objective`."""
