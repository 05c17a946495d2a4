"""What each collective's transfer takes: as measured, as fitted, and under a what-if."""
