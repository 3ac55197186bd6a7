"""Intel TDX guests. Importing this package loads no verifier, so that `layout` stays light."""
