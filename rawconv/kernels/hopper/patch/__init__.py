"""The patch kernel, which brings each input pixel into shared memory once for all taps."""
