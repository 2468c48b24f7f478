"""What each command runs: the jobs that the pipeline executes, and the steps around them."""
