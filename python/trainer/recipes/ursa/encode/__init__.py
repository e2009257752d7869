"""The `data encode` command, which turns videos and pictures into URSA's codes."""
