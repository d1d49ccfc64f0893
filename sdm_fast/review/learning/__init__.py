"""The parts of a session that need torch: feature extraction, query selection, fitting and exports."""
