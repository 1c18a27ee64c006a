"""One routing field of a reply, in any server's form: decoding it, and encoding it."""
