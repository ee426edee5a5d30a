"""What a model learns about time: the days that recur, and the trend of each series."""
