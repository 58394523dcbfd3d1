"""What earlier releases stored, brought to the present format."""
