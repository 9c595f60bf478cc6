"""What learns: algorithms, return maths, stores and the learner. Internal."""
