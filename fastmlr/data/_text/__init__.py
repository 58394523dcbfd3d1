"""What all readers share: opening and decoding files, and the one reader of delimited tables."""
