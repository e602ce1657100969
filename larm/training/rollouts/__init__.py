"""Where the learner's data comes from: its own ranks, or workers on Ray."""
