"""Private. One folder an op; docs/contributing.md says what each of its files holds."""
