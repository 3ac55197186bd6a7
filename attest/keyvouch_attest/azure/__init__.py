"""Azure confidential VMs. Importing this package loads no verifier, so `layout` stays light."""
