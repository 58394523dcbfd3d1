"""Private. What both trainers share: their settings' checks, their results and their curves."""
