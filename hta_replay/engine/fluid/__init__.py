"""The fluid network model: flows are rates, not packets, and share links max-min fairly."""
