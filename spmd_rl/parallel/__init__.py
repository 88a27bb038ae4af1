"""Process groups, and the collectives that stages share."""
