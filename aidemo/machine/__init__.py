"""What this computer is, and how to install on it. Only the standard library is used here."""
