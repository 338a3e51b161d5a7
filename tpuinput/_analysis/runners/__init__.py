"""Work over all the files, in pieces: on this process's threads, or on Beam."""
