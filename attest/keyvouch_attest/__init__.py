"""What the broker and its clients must compute alike. Nothing here uses a network or database."""
