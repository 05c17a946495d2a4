"""A trace as flow records, timed by an uncalibrated replay under SimAI's physics."""
