"""`keyvouch run`: one attestation for a whole tree of processes that know nothing of Keyvouch."""
