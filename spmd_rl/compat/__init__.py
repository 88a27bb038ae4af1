"""What lets files and command lines of other frameworks run here."""
