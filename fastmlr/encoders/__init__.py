"""Encoders turn a model's inputs into features. Each fits, saves and loads itself."""
