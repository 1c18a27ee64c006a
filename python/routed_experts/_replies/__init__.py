"""From a server's reply to its choices and samples."""
