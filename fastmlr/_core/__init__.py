"""Private. What every layer uses: argument checks, saved files, the terminal, and `compat`."""
