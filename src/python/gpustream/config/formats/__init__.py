"""One reader and writer a format, each able to say where its input is broken."""
