"""What the ops share: registration, routing, and the helpers of launchers, references and cases."""
