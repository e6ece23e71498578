"""What a run can tell of itself: its health, its report, and the story of any one account."""
