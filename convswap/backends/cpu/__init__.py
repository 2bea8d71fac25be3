"""The back end that generates code for the CPU. Compiler processes import it without torch."""
