"""The `convswap` command. Nothing here imports torch until a command runs."""
