"""The HTML report, and how results show themselves in a notebook."""
