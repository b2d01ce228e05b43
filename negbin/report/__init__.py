"""What a fit shows of itself: its summary, its warnings, tables of several fits, and plots."""
