"""What every other package needs: errors, files, the cache, the timer and torch's internals."""
