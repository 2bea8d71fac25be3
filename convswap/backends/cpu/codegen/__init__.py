"""A small vector-loop builder over LLVM, with its targets and its compile cache."""
