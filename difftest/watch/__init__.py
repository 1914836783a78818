"""Records the programs that a job runs, and judges them. The job imports this file too."""
