"""Process groups, the collectives that stages share, and ending the job when a rank fails."""
