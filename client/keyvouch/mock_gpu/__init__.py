"""Mock GPU TEEs: a process for each, which a sandbox starts. They protect nothing from its user."""
