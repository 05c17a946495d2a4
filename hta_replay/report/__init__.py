"""Results for people and for programs: JSON-ready summaries and terminal tables."""
