"""Rewards, and the grader that runs them where they cannot stall a job."""
