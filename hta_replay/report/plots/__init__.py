"""A picture for each analysis: `draw(frame)` gives a matplotlib figure."""
