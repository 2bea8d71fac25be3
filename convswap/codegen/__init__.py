"""A small vector-loop builder over LLVM, with its compile cache and thread launch."""
