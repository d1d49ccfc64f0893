"""The static HTML report, and the views and tiles that it shares with the review server."""
